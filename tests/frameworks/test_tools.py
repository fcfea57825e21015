"""DeepSpeed and TRL end with the losses that they have under their own launchers. Three nodes can be reordered."""

import json
import re
import shlex
import sys
from pathlib import Path

import pytest

from tests.driving import WAIT_FOR_GLOO, Launcher, free_ports

pytestmark = [pytest.mark.frameworks, pytest.mark.xdist_group("tools")]  # they share their reference runs

PROGRAMS = Path(__file__).with_name("programs")
ENV = {
    **WAIT_FOR_GLOO,
    "OMP_NUM_THREADS": "1",  # the thread count changes how sums round
    "HF_HUB_OFFLINE": "1",
    "PATH": f"{Path(sys.executable).parent}:/usr/sbin:/usr/bin:/bin",
}
THREE_NODES = "-N3 --nodelist=n[1-3] --gres=gpu:1"
REORDERED = ["n1", "n3", "n2"]
ZERO = shlex.join([str(PROGRAMS / "deepspeed_zero.py"), "out"])
TINY_MODEL = """
import json, os, tokenizers, torch, transformers
words = ["<eos>", "<pad>", *map(str, range(30))]
tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "<pad>"))
tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<eos>", pad_token="<pad>")
tokenizer.save_pretrained("model")
torch.manual_seed(0)
sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32, **sizes)).save_pretrained("model")
os.mkdir("data")
with open("data/train.jsonl", "w") as file:
    for row in torch.randint(30, (48, 8)).tolist():
        print(json.dumps({"text": " ".join(map(str, row))}), file=file)
"""


def zero_results(launcher):
    results = [json.loads(path.read_text()) for path in sorted(launcher.directory.glob("out/rank*.json"))]
    assert [result["stage"] for result in results] == [3] * 3
    return [result.pop("host") for result in results], results


@pytest.fixture(scope="module")
def under_deepspeed(tmp_path_factory):
    with Launcher(tmp_path_factory.mktemp("deepspeed")) as launcher:
        launcher.run(
            "--num_gpus=3", "--master_port", *free_ports(1), *shlex.split(ZERO), program=["deepspeed"], env=ENV
        )
        return zero_results(launcher)[1]


@pytest.mark.lab
def test_zero_on_reordered_nodes(lab, launcher, under_deepspeed):
    lab.sbatch(THREE_NODES, f"autolaunch deepspeed {ZERO}", env=ENV)
    assert zero_results(launcher) == (REORDERED, under_deepspeed)


@pytest.fixture(scope="module")
def sft(tmp_path_factory):
    """The arguments of `trl sft`, and the losses that it gives."""
    with Launcher(directory := tmp_path_factory.mktemp("trl")) as launcher:
        launcher.run("-c", TINY_MODEL, program=[sys.executable], env=ENV)
        arguments = ["--model_name_or_path", f"{directory}/model", "--dataset_name", f"{directory}/data"]
        arguments += shlex.split(
            "--output_dir out --use_cpu --bf16 false --max_steps 3 --save_steps 3 --logging_steps 1 "
            "--learning_rate 0.01 --per_device_train_batch_size 2 --report_to none"
        )
        launcher.run(
            "--nproc_per_node", 3, "--master_port", *free_ports(1), *arguments, program=["trl", "sft"], env=ENV
        )
        return arguments, sft_losses(launcher)


def sft_losses(launcher):
    state = json.loads((launcher.directory / "out/checkpoint-3/trainer_state.json").read_text())
    assert len(list(launcher.directory.glob("out/checkpoint-3/rng_state_*"))) == 3  # one for each rank
    return [(entry["loss"], entry["grad_norm"]) for entry in state["log_history"]]


@pytest.mark.lab
def test_trl_with_a_config_of_accelerate_on_reordered_nodes(lab, launcher, sft):
    launcher.script("distributed_type: MULTI_GPU\n", "accelerate.yaml")
    line = "autolaunch --log-dir logs accelerate launch --config_file accelerate.yaml -m trl.scripts.sft"
    lab.sbatch(THREE_NODES, f"{line} {shlex.join(sft[0])}", env=ENV)
    assert sft_losses(launcher) == sft[1]
    status = json.loads(launcher.run("status", "--json", "logs").stdout)
    assert [rank["node"] for rank in status["ranks"]] == REORDERED


@pytest.mark.lab
def test_jax_takes_its_ranks_from_slurms_variables(lab):
    output = lab.sbatch(THREE_NODES, f"autolaunch {PROGRAMS / 'jax_sum.py'}", env={**ENV, "JAX_PLATFORMS": "cpu"})
    assert sorted(re.findall(r"RESULT (.*)", output)) == [f"{i} {i} {node} 6" for i, node in enumerate(REORDERED)]
