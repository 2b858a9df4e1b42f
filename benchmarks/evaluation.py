"""Multiple-choice scoring against lm-evaluation-harness.

Both score SmolLM2-135M-Instruct in fp32 on the same prompts. To stay within four minutes on two cores, these are a
seeded slice of Tatabahasa's 349 questions: 80 at no shots, 8 at three shots, and 8 answered by their choices'
texts. The time is that of tokenizing and scoring with the model loaded. The harness (0.4.13) is called at its model
layer with its logits cache on, and the faster of batch sizes 4 and 16 counts.
"""

import json
import time

from mallam.config.release import EvalConfig, PromptConfig
from mallam.pretrain.evaluation.evaluator import Evaluator
from mallam.pretrain.evaluation.tasks import Prompt, build_prompts, read_task
from mallam.pretrain.release.models import find_model

from .harness import ROOT, Bench, Figure, measure, peer_python

PEERS = ["evaluation"]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SLICES = [(80, 0, "letter"), (8, 3, "letter"), (8, 0, "text")]
BATCH_SIZES = (4, 16)


def prepare() -> str:
    from huggingface_hub import snapshot_download

    return str(snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "*.jinja", "model.safetensors"]))


def run(bench: Bench) -> list[Figure]:
    model, prompts = prepare(), _prompts(bench)
    pairs = bench.scratch / "pairs.json"
    pairs.write_text(json.dumps([(prompt.text, answer) for prompt in prompts for answer in prompt.answers]))
    command = [peer_python("evaluation"), ROOT / "benchmarks" / "peers" / "harness_likelihoods.py", model, pairs]
    peer = json.loads(measure([*command, *BATCH_SIZES], {"CUDA_VISIBLE_DEVICES": ""}).stdout.splitlines()[-1])
    ours, seconds = _score(model, prompts)
    gap = max(abs(mine - theirs) for mine, theirs in zip(ours, peer["log_likelihoods"], strict=True))
    size, fastest = min(peer["seconds"].items(), key=lambda item: item[1])
    times = f"{seconds:.1f} s against {fastest:.1f} s at batch size {size}"
    return [
        Figure("Largest difference in a choice's log-likelihood", gap, at_most=1e-3, note=f"{len(ours)} choices"),
        Figure("Speed against lm-evaluation-harness", fastest / seconds, "x", at_least=1, note=times),
    ]


def _prompts(bench: Bench) -> list[Prompt]:
    task, prompts = read_task(bench.data / "instructions" / "quiz-tatabahasa.jsonl"), []
    for count, shots, answer_with in SLICES:
        limit = max(1, count // 20) if bench.quick else count
        settings = EvalConfig(limit=limit, prompt=PromptConfig(answer_with=answer_with))
        prompts += build_prompts(task, shots, settings, seed=0)
    return prompts


def _score(model: str, prompts: list[Prompt]) -> tuple[list[float], float]:
    evaluator = Evaluator([find_model(model)], EvalConfig(precision="fp32"), seed=0)
    (loaded,) = evaluator.models
    loaded.network.cpu()
    evaluator.answer(loaded, prompts[:1], "warm-up")
    started = time.perf_counter()
    answers = evaluator.answer(loaded, prompts, "scoring")
    return [total for _, evidence in answers for total in evidence["log_likelihoods"]], time.perf_counter() - started
