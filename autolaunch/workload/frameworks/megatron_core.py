"""What the frameworks built on Megatron Core share: its names, its order of ranks and its model's settings."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping

from autolaunch.errors import InputError
from autolaunch.workload.degrees import REST
from autolaunch.workload.framework_settings import ModelShape
from autolaunch.workload.script_flags import Flags, Lookup, count, is_on

DEGREES = {
    "tp": "tensor_model_parallel_size",
    "cp": "context_parallel_size",
    "pp": "pipeline_model_parallel_size",
    "ep": "expert_model_parallel_size",
    "etp": "expert_tensor_parallel_size",
    "weight_shards": "tensor_parallel_num_weight_shards",
    "expert_weight_shards": "expert_tensor_parallel_num_weight_shards",
}
# No other library has these names, whereas many have a context_parallel_size.
OWN_DEGREES = tuple(DEGREES[axis] for axis in ("tp", "pp", "ep", "weight_shards", "expert_weight_shards"))
# Settings of forks and older versions that regroup the ranks, each with the value at which it does nothing.
_OTHER_LAYOUTS = {
    "ds_sequence_parallel_size": 1,
    "moe_expert_parallel_size": 1,
    "encoder_pipeline_model_parallel_size": 0,
    # Multimodal jobs give each module a grid of its own.
    **{f"{prefix}llm_{key}": 0 for prefix in ("", "mimo_") for key in ("offset", "tp", "dp")},
}
# These degrees do not change the groups. They belong to pipeline interleaving or to another engine or model, or they
# only state the data-parallel remainder.
_HARMLESS = r"virtual_|vpp|(vllm|sglang|rollout|inference|eval|teacher|target|dynamic|_in|_per)_|^data_parallel_size$"


def regrouping(flags: Flags, lookup: Lookup, read_keys: Collection[str]) -> str | None:
    """Return a reason that names any setting whose groups of ranks the usual grids do not describe."""
    known = (lookup(key) for key, idle in _OTHER_LAYOUTS.items() if (count(lookup, key) or 0) > idle)
    unread = (found for key, found in flags.degrees() if key not in read_keys and not re.search(_HARMLESS, key))
    setting = next(known, None) or next(unread, None)
    return f"{setting.where} groups its ranks in a way that is not read" if setting else None


def etp_is_open(set_to: Mapping[str, int]) -> bool:
    """Return whether the groups depend on the default of etp, which is tp in Megatron-LM and NeMo, and 1 elsewhere."""
    return "etp" not in set_to and set_to.get("ep", 1) > 1 and set_to.get("tp", 1) > 1


def grids(
    lookup: Lookup, set_to: Mapping[str, int], given: Mapping[str, str], default_etp: int | None = None
) -> tuple[dict[str, int], dict[str, int]]:
    """Return the dense grid and the expert grid. The second is empty for a model without experts."""
    tp, cp, pp, ep = (set_to.get(axis, 1) for axis in ("tp", "cp", "pp", "ep"))
    etp = set_to.get("etp", default_etp or tp)
    grid = {"tp": tp, "cp": cp, **_remat("gtp_remat", "weight_shards", tp, set_to, given), "ep": 1}
    expert = {"etp": etp, "ep": ep, **_remat("expert_gtp_remat", "expert_weight_shards", etp, set_to, given)}
    has_experts = count(lookup, "num_experts", "num_moe_experts") or expert != {"etp": default_etp or tp, "ep": 1}
    if is_on(lookup, "use_tp_pp_dp_mapping"):
        grid, expert = {**grid, "pp": pp, "dp": REST}, {**expert, "pp": pp, "edp": REST}
    else:
        grid, expert = {**grid, "dp": REST, "pp": pp}, {**expert, "edp": REST, "pp": pp}
    return grid, expert if has_experts else {}


def _remat(axis: str, key: str, tensor: int, set_to: Mapping[str, int], given: Mapping[str, str]) -> dict[str, int]:
    """Return the axis that is added when weights are cut into more shards than there are tensor-parallel ranks."""
    shards = set_to.get(key, tensor)
    if shards % tensor:
        raise InputError(f"{given[key]} is not a multiple of the tensor-parallel degree, {tensor}")
    return {axis: shards // tensor} if shards > tensor else {}


def model_shape(lookup: Lookup) -> ModelShape:
    heads, groups = count(lookup, "num_attention_heads"), count(lookup, "num_query_groups")
    fp16, bf16 = is_on(lookup, "fp16"), is_on(lookup, "bf16")
    halved = is_on(lookup, "grad_reduce_in_bf16") or (fp16 and not is_on(lookup, "accumulate_allreduce_grads_in_fp32"))
    activation = lookup("activation_func")
    strategy = lookup("data_parallel_sharding_strategy")
    fsdp = is_on(lookup, "use_torch_fsdp2") or bool(strategy and strategy.value == "optim_grads_params")
    # In a multimodal model, seq_length is the image encoder's.
    lengths = count(lookup, "seq_length", "encoder_seq_length", "sequence_length"), count(lookup, "decoder_seq_length")
    return ModelShape(
        layers=count(lookup, "num_layers", "encoder_num_layers"),
        hidden=count(lookup, "hidden_size"),
        sequence=max(filter(None, lengths), default=None),
        micro_batch=count(lookup, "micro_batch_size"),
        global_batch=count(lookup, "global_batch_size"),
        ffn_hidden=count(lookup, "ffn_hidden_size"),
        gated=is_on(lookup, "swiglu") or bool(activation and activation.value == "swiglu"),
        key_value_share=min(1, groups / heads) if heads and groups else 1,
        vocabulary=count(lookup, "vocab_size", "padded_vocab_size"),
        experts=count(lookup, "num_experts", "num_moe_experts"),
        top_k=count(lookup, "moe_router_topk"),
        expert_hidden=count(lookup, "moe_ffn_hidden_size"),
        layers_per_chunk=count(lookup, "num_layers_per_virtual_pipeline_stage"),
        value_bytes=2 if fp16 or bf16 else 4,
        gradient_bytes=2 if halved else 4,
        sharded_optimizer=fsdp or is_on(lookup, "use_distributed_optimizer"),
        sharded_weights=fsdp,
    )
