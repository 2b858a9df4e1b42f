"""All use of DeepSpeed: its import, its config, and where each rank's part of a parameter lies inside it.

Much of this rests on DeepSpeed's private names, so pyproject.toml pins its version.
"""

import contextlib
import functools
import importlib
import logging
import os
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .architecture import Shape
from .estimates import Job, Tuning, bucket_elements, update_elements
from .timing import StepTimer
from .tuning import HPZ_KEY

_COLLECTIVES = {
    "all_gather": "all_gather",
    "all_gather_into_tensor": "all_gather",
    "reduce_scatter_tensor": "reduce_scatter",
    "all_reduce": "all_reduce",
    "reduce": "reduce",
}


class Slice(NamedTuple):
    """Consecutive elements of a flattened tensor."""

    name: str
    shape: tuple[int, ...]
    """Of the whole tensor."""
    start: int
    tensor: Tensor


class Fragment(NamedTuple):
    """Elements `start` to `start + size` of a parameter, kept at `offset` in a partition."""

    name: str
    shape: tuple[int, ...]
    start: int
    offset: int
    size: int

    def view(self, flat: Tensor) -> Tensor:
        return flat.narrow(0, self.offset, self.size)


@dataclass
class Partition:
    """One of DeepSpeed's flat fp32 buffers, with the optimizer's state in the same layout."""

    weights: Tensor
    group: int
    fragments: list[Fragment]
    moments: dict[str, Tensor] = field(default_factory=dict)


def import_deepspeed(device_type: str) -> Any:
    """Imports DeepSpeed for a kind of device, which it fixes on import."""
    os.environ["DS_ACCELERATOR"] = device_type
    deepspeed = importlib.import_module("deepspeed")
    if "TORCHDYNAMO_DISABLE" not in os.environ:  # its own Muon, which we never use, would load the compiler for 3 s
        os.environ["TORCHDYNAMO_DISABLE"] = "1"
        try:
            importlib.import_module("deepspeed.runtime.zero.muon.muon_optimizer")
        finally:
            del os.environ["TORCHDYNAMO_DISABLE"]
    return deepspeed


def start_deepspeed(device: torch.device) -> None:
    """Makes DeepSpeed adopt the process group."""
    os.environ["RANK"], os.environ["WORLD_SIZE"] = str(dist.get_rank()), str(dist.get_world_size())
    # Without it, DeepSpeed on a CPU looks for numactl in a subprocess at every reduction.
    os.environ.setdefault("LOCAL_SIZE", os.environ.get("LOCAL_WORLD_SIZE", "1"))
    deepspeed = import_deepspeed(device.type)
    deepspeed.utils.logger.setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
    # This op compiles for a minute on first use, and a kill meanwhile leaves a lock that hangs later runs.
    backend: Any = importlib.import_module("deepspeed.comm.torch")
    backend.build_shm_op = lambda: None
    deepspeed.init_distributed(dist.get_backend(), auto_mpi_discovery=False)


def deepspeed_config(job: Job, tuning: Tuning, raw: dict[str, Any]) -> dict[str, Any]:
    """Builds the DeepSpeed config for a job, with the user's `raw` keys merged over it."""
    config = {
        # The engine marks the last pass itself; any number above one makes DeepSpeed accumulate.
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 2,
        # The optimizer clips, by the norm that the spike guard sees.
        "gradient_clipping": 0.0,
        "bf16": {"enabled": tuning.precision == "bf16"},
        "communication_data_type": tuning.reduce_precision,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "timers": {"throughput": {"enabled": False}},  # it waits for the GPU at every pass
        "zero_optimization": _zero_settings(job, tuning),
    }
    if tuning.zero_stage > 1:  # with this, stage 1 would switch to an optimizer that a NaN crashes
        config["data_types"] = {"grad_accum_dtype": "fp32"}
    return _merged(_merged(config, raw), {"zero_optimization": {HPZ_KEY: tuning.hpz}})


def _zero_settings(job: Job, tuning: Tuning) -> dict[str, Any]:
    zero: dict[str, Any] = {
        "stage": tuning.zero_stage,
        "overlap_comm": tuning.overlap_communication,
        "reduce_bucket_size": bucket_elements(job.shape),
    }
    in_host_memory = {"device": "cpu", "pin_memory": job.device.is_gpu}
    if tuning.offload != "none":
        zero["offload_optimizer"] = in_host_memory
    if tuning.offload == "all":
        zero["offload_param"] = in_host_memory
    if tuning.zero_stage == 3:
        zero |= _gathering(job.shape, lean=tuning.activation_checkpointing)
        zero["sub_group_size"] = update_elements(job.workers)
    return zero


def _gathering(shape: Shape, *, lean: bool) -> dict[str, Any]:
    """With memory to spare, a block is gathered once a pass; without, again for the backward pass."""
    return {
        "stage3_param_persistence_threshold": shape.hidden_size,  # only the norms stay whole
        "stage3_prefetch_bucket_size": shape.block if lean else 2 * bucket_elements(shape),
        "stage3_max_live_parameters": 3 * shape.block + shape.embedding if lean else 2 * shape.parameters,
        "stage3_max_reuse_distance": 0 if lean else 4 * shape.parameters,
        "memory_efficient_linear": False,
    }


def _merged(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    nested = {
        key: _merged(base[key], value)
        for key, value in changes.items()
        if isinstance(value, dict) and isinstance(base.get(key), dict)
    }
    return base | changes | nested


def partitioned_init(settings: dict[str, Any]) -> contextlib.AbstractContextManager[Any]:
    """Returns the context in which to build the model, so that under stage 3 no rank ever holds all of it."""
    import deepspeed
    from deepspeed.utils import groups

    if settings["zero_optimization"]["stage"] < 3:
        return contextlib.nullcontext()
    if (hpz_group := groups._get_zero_param_intra_parallel_group()) is not None:  # an earlier engine's
        groups._release_process_group_references(hpz_group)
    dtype = torch.bfloat16 if settings["bf16"]["enabled"] else torch.float32
    context: contextlib.AbstractContextManager[Any]
    context = deepspeed.zero.Init(config_dict_or_path=settings, dtype=dtype, mem_efficient_linear=False)
    return context


class Zero:
    """Runs a network's passes and updates under DeepSpeed, and exposes this rank's partitions."""

    def __init__(
        self, network: Any, optimizer: torch.optim.Optimizer, settings: dict[str, Any], timer: StepTimer
    ) -> None:
        import deepspeed

        self._is_stage_3 = settings["zero_optimization"]["stage"] == 3
        if self._is_stage_3:
            # One gather and one set of hooks for a block, outside what is compiled, instead of nine inside.
            deepspeed.utils.set_z3_leaf_modules(network, [type(network.model.layers[0])])
        self.engine = deepspeed.initialize(model=network, optimizer=optimizer, config=settings)[0]
        self._zero = self.engine.optimizer
        self._parameters: dict[str, Any] = dict(network.named_parameters())
        self._names = {id(parameter): name for name, parameter in self._parameters.items()}
        self.partitions = list(self._of_stage_3() if self._is_stage_3 else self._of_stages_1_and_2())
        self._report_collectives(timer)

    def forward(self, **inputs: Any) -> Tensor:
        loss: Tensor = self.engine(**inputs)
        return loss

    def forward_backward(self, weight: float, *, is_last: bool, **inputs: Any) -> Tensor:
        """Adds the gradients of `weight` times a pass's loss, and returns the loss."""
        self.engine.set_gradient_accumulation_boundary(is_last)
        loss = self.forward(**inputs)
        self.engine.backward(loss * weight, scale_wrt_gas=False)
        return loss.detach()

    def step(self) -> None:
        self.engine.step()

    def close(self) -> None:
        """Removes the hooks and process-wide references that would keep the model alive."""
        self.engine.destroy()

    def weights(self) -> Iterator[Slice]:
        for partition in self.partitions:
            for fragment in partition.fragments:
                yield Slice(fragment.name, fragment.shape, fragment.start, fragment.view(partition.weights.detach()))

    def gradients(self) -> Iterator[Slice]:
        """Yields this rank's part of the reduced gradients, between the last pass and the update."""
        for partition in self.partitions:
            for fragment in partition.fragments:
                parameter = self._parameters[fragment.name]
                if self._is_stage_3:
                    gradient = self._zero.get_local_fp32_grad_for_param(parameter)[: fragment.size]
                else:
                    gradient = parameter._hp_mapping.get_lp_grad_fragment(parameter._index_in_param_group)
                yield Slice(fragment.name, fragment.shape, fragment.start, gradient.flatten())

    def publish_weights(self) -> None:
        """Makes the passes use the fp32 weights as they are now."""
        if not self._is_stage_3:
            self._zero.update_lp_params()
            return
        self.release_gathered()  # or small parameters keep their old values
        for partition, parameters in zip(self.partitions, self._zero.fp16_groups, strict=True):
            parts = partition.weights.detach().split([parameter.partition_numel() for parameter in parameters])
            for parameter, part in zip(parameters, parts, strict=True):
                parameter.ds_tensor.data.copy_(part)
        self._zero.invalidate_secondary_tensor()  # hpZ's copies

    def release_gathered(self) -> None:
        if self._is_stage_3:
            self._zero.empty_partition_cache()

    def resident_parameters(self) -> int:
        """Counts the elements of the model that this rank holds right now."""
        whole = sum(parameter.data.numel() for parameter in self._parameters.values())
        parts = (parameter.ds_tensor.numel() for parameter in self._parameters.values())
        return int(whole + (sum(parts) if self._is_stage_3 else 0))

    def _of_stage_3(self) -> Iterator[Partition]:
        """Every parameter is cut into equal parts, the last ones padded."""
        for index, parameters in enumerate(self._zero.fp16_groups):
            fragments, offset = [], 0
            for parameter in parameters:
                part = parameter.partition_numel()
                start = dist.get_rank() * part
                if (size := min(part, parameter.ds_numel - start)) > 0:
                    fragments.append(
                        Fragment(self._names[id(parameter)], tuple(parameter.ds_shape), start, offset, size)
                    )
                offset += part
            yield Partition(
                self._zero.fp32_partitioned_groups_flat[index], self._zero.sub_group_to_group_id[index], fragments
            )

    def _of_stages_1_and_2(self) -> Iterator[Partition]:
        """A group's parameters are joined end to end, and then cut."""
        for index, parameters in enumerate(self._zero.bit16_groups):
            fragments = []
            for parameter in parameters:
                if (mapping := parameter._hp_mapping) is not None:
                    whole, ours = mapping.lp_fragment_address, mapping.hp_fragment_address
                    name = self._names[id(parameter)]
                    fragments.append(Fragment(name, tuple(parameter.shape), whole.start, ours.start, ours.numel))
            yield Partition(self._zero.single_partition_of_fp32_groups[index], index, fragments)

    def _report_collectives(self, timer: StepTimer) -> None:
        """Wraps DeepSpeed's collectives in the timer. Its own logger would wait for the GPU at each of them."""
        backend = importlib.import_module("deepspeed.comm.comm").cdb
        for method, kind in _COLLECTIVES.items():
            original = functools.partial(getattr(type(backend), method), backend)
            setattr(backend, method, functools.partial(_timed_collective, timer, kind, original))
        if not self.engine.zero_overlap_comm():
            return
        # The calls in which computing waits for collectives on other CUDA streams.
        waits = [(self.engine, "allreduce_gradients")]
        if self._is_stage_3:
            waits.append((self._zero.parameter_offload.get_param_coordinator(), "fetch_sub_module"))
            waits.append((self._zero, "_DeepSpeedZeroOptimizer_Stage3__reduce_and_partition_ipg_grads"))
        else:
            waits.append((self._zero, "average_tensor"))
        for owner, method in waits:
            setattr(owner, method, timer.blocking(getattr(owner, method)))


def _timed_collective(timer: StepTimer, kind: str, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    size = max(_bytes_in(value) for value in (*args, *kwargs.values()))
    with timer.collective(kind, size):
        work = call(*args, **kwargs)
    return None if work is None else _TimedWork(work, timer, kind)


def _bytes_in(value: Any) -> int:
    if isinstance(value, list):
        return sum(map(_bytes_in, value))
    return value.nbytes if isinstance(value, torch.Tensor) else 0


class _TimedWork:
    def __init__(self, work: Any, timer: StepTimer, kind: str) -> None:
        self._work, self._timer, self._kind = work, timer, kind

    def wait(self, *args: Any, **kwargs: Any) -> Any:
        with self._timer.collective(self._kind, None):
            return self._work.wait(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._work, name)
