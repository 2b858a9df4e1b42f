from dataclasses import replace

import pytest

from mallam.config.train import ModelConfig, RecipeConfig
from mallam.errors import UserError
from mallam.files import write_json
from mallam.pretrain.engine import model_config
from mallam.pretrain.engine.architecture import Shape
from mallam.pretrain.engine.estimates import GIB, GPUS, Device, Job, peak_flops
from mallam.pretrain.engine.tuning import FitRecord, choose_tuning, communication_advice, fits, refuse_hopeless
from mallam.pretrain.engine.zero import deepspeed_config

CPU = Device("the CPU", 8 * GIB, is_gpu=False)
T4 = Device("Tesla T4", 15 * GIB, has_bf16=False)


def job(preset="mallam-1.1b", device=GPUS["h100"], workers=8, context=4096):
    shape = Shape.of(model_config(ModelConfig(preset=preset), 32_000, context))
    return Job(shape, context, 24 * workers, "adamw", workers, device)


def tuning(for_job, **train):
    return choose_tuning(RecipeConfig(**train), for_job)


def test_the_device_chooses_the_path():
    def path(found):
        return found.precision, found.attention, found.compile, found.overlap_communication

    assert path(tuning(job())) == ("bf16", "flash", True, True)
    assert path(tuning(job("small", T4))) == ("fp32", "split", False, True)
    assert path(tuning(job("small", CPU, context=128))) == ("fp32", "sdpa", False, False)
    assert tuning(job("small", CPU), precision="fastest").precision == "bf16"
    assert tuning(job("small", replace(CPU, has_bf16=False)), precision="fastest").precision == "fp32"


@pytest.mark.parametrize(
    ("preset", "gpu", "workers", "checkpointing", "offload"),
    [
        ("mallam-1.1b", "h100", 1, False, "none"),
        ("mallam-5b", "a100-80gb", 40, False, "none"),
        ("mallam-5b", "a100-40gb", 8, True, "none"),
        ("mallam-3b", "l4", 1, True, "optimizer"),
    ],
)
def test_checkpointing_and_offload_come_only_when_memory_requires(preset, gpu, workers, checkpointing, offload):
    wanted = job(preset, GPUS[gpu], workers)
    found = tuning(wanted)
    assert (found.activation_checkpointing, found.offload) == (checkpointing, offload)
    assert fits(wanted, found)


def test_a_model_far_too_large_is_refused_before_it_is_built():
    refuse_hopeless(job("mallam-125m", CPU, workers=2), tuning(job("mallam-125m", CPU, workers=2)))
    with pytest.raises(UserError, match="choose a smaller model"):
        refuse_hopeless(job("mallam-5b", CPU, workers=2), tuning(job("mallam-5b", CPU, workers=2)))


def test_what_the_user_sets_stands():
    settings = {"micro_batch": 64, "attention": "sdpa", "compile": False, "loss_chunk": 100, "zero_stage": 2}
    settings |= {"activation_checkpointing": False, "offload": "none", "overlap_communication": False}
    assert vars(tuning(job(), **settings)) == settings | {"precision": "bf16", "reduce_precision": "fp32", "hpz": 1}


@pytest.mark.parametrize(("device", "train"), [(CPU, {"attention": "flash"}), (T4, {"precision": "bf16"})])
def test_a_kernel_that_the_device_lacks_is_refused(device, train):
    with pytest.raises(UserError, match="Set it to auto"):
        tuning(job("small", device), **train)


def test_buckets_follow_the_model_and_raw_keys_are_merged_over_them():
    def zero(preset, raw):
        return deepspeed_config(job(preset), tuning(job(preset)), raw)["zero_optimization"]

    assert zero("small", {})["reduce_bucket_size"] < zero("mallam-5b", {})["reduce_bucket_size"] / 10
    assert zero("small", {"zero_optimization": {"reduce_bucket_size": 7}}) == zero("small", {}) | {
        "reduce_bucket_size": 7
    }


@pytest.mark.parametrize(
    ("name", "teraflops"),
    [
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA A100-SXM4-80GB", 312),
        ("NVIDIA A10G", 70),
        ("NVIDIA L40S", 362),
        ("Tesla T4", None),
    ],
)
def test_a_gpus_peak_is_found_by_the_drivers_name(name, teraflops):
    assert peak_flops(name) == (teraflops and teraflops * 1e12)


def test_a_recorded_micro_batch_holds_for_the_same_job_only(tmp_path):
    def recorded(for_job):
        return FitRecord(tmp_path, for_job).micro_batch(tuning(for_job))

    FitRecord(tmp_path, job()).save(tuning(job(), micro_batch=5), 1.2, 1)
    FitRecord(tmp_path, job(workers=4)).save(tuning(job(), micro_batch=3), 1.3, 1)
    assert [recorded(job(workers=workers)) for workers in (8, 4, 2)] == [5, 3, None]
    assert recorded(job(device=replace(GPUS["h100"], memory=60 * GIB))) is None
    assert [FitRecord(tmp_path, each).underestimate() for each in (job(workers=2), job("small"))] == [1.3, None]
    (tmp_path / "train" / "fit.json").write_text('{"version": 2}')
    with pytest.raises(UserError, match="version 2 of the 'fit' format"):
        recorded(job())


def test_a_micro_batch_that_the_first_release_recorded_is_found(tmp_path):
    fits = {"031d5eeada2cdf9ce7f55adcd397d2a3": {"device_bytes": 1, "micro_batch": 7}}
    write_json(tmp_path / "train" / "fit.json", {"version": 1, "fits": fits})
    assert FitRecord(tmp_path, job()).micro_batch(tuning(job())) == 7


def test_the_advice_on_communication_names_what_fits_and_sends_least():
    assert "zero_stage=1" in communication_advice(RecipeConfig(), job("mallam-5b", GPUS["a100-80gb"], 40), 8)
    assert "zero_stage" not in communication_advice(RecipeConfig(), job("mallam-5b", GPUS["l4"], 40), 8)
