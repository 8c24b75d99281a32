"""Every causal, masked and sequence-to-sequence language model, image classifier and speech model."""

import contextlib
import copy
import functools
import inspect
from collections.abc import Collection, Iterator
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.models.auto import modeling_auto

from zoo import Builder, Specimen

MAX_PARAMETERS = 60e6, 300e6  # shrunk, and realistic
TASKS = {
    "causal": "CAUSAL_LM",
    "masked": "MASKED_LM",
    "seq2seq": "SEQ_TO_SEQ_CAUSAL_LM",
    "image": "IMAGE_CLASSIFICATION",
    "ctc": "CTC",
    "speech": "SPEECH_SEQ_2_SEQ",
}
# The names that configurations have for each size, with its shrunk and its realistic value.
SIZES = {
    "hidden_size d_model n_embd embed_dim dim emb_dim embedding_size hidden_dim embedding_dim": (64, 512),
    "word_embed_proj_dim": (64, 512),
    "intermediate_size ffn_dim d_ff n_inner encoder_ffn_dim decoder_ffn_dim ffn_hidden_size d_inner dff": (96, 1536),
    "intermediate_size_mlp": (96, 1536),
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size": (32, 256),
    "expert_ffn_hidden_size": (32, 256),
    "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers num_decoder_layers": (2, 4),
    "num_encoder_layers": (2, 4),
    "num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads": (4, 8),
    "attention_heads": (4, 8),
    "head_dim d_kv d_head v_head_dim kv_channels attention_head_dim global_head_dim": (16, 64),
    "qk_nope_head_dim qk_rope_head_dim rotary_dim": (8, 32),
    "kv_lora_rank q_lora_rank hidden_size_per_layer_input": (16, 128),
    "vocab_size src_vocab_size tgt_vocab_size decoder_vocab_size vocab_size_per_layer_input": (256, 8192),
    "num_experts num_local_experts n_routed_experts moe_num_experts": (4, 8),
    "num_experts_per_tok moe_k moe_topk top_k_experts": (2, 2),
    "n_group topk_group first_k_dense_replace mamba_n_groups n_groups": (1, 1),
    "mamba_n_heads mamba_num_heads": (8, 16),
    "mamba_d_head mamba_head_dim linear_key_head_dim linear_value_head_dim mamba_d_state ssm_state_size": (16, 64),
    "linear_num_key_heads linear_num_value_heads": (2, 8),
    "chunk_size mamba_chunk_size sliding_window": (8, 64),
    "image_size": (64, 224),
}
UNSET = "unset"  # stands for the sizes that are None
DEPTHS = {name for names in SIZES for name in names.split() if name.endswith(("layer", "layers"))}
WIDTHS = {name for names in SIZES for name in names.split() if "vocab" not in name and "experts" not in name} - DEPTHS
ATTEMPTS = {UNSET}, set[str](), DEPTHS, {UNSET, *WIDTHS}  # what is kept, until a model trains


def _is_size(item: Any) -> bool:
    """0 and 1 often turn a feature off."""
    return type(item) is int and item > 1


def _shrunk(config: Any, is_realistic: bool, kept: Collection[str]) -> Any:
    """Made anew, so that what it derives from its sizes follows. `kept` are the sizes that stay as they are."""
    given: dict[str, Any] = {"use_cache": False} if hasattr(config, "use_cache") else {}
    for names, sizes in SIZES.items():
        for name in {*names.split()}.intersection(vars(config)).difference(kept):
            if _is_size(size := vars(config)[name]) or (size is None and UNSET not in kept):
                given[name] = sizes[is_realistic]
    if "num_key_value_heads" in vars(config) and "num_attention_heads" in given:
        is_grouped = config.num_key_value_heads not in (None, config.num_attention_heads)
        given["num_key_value_heads"] = given["num_attention_heads"] // (1 + is_grouped)
    if "patch_size" in vars(config) and "image_size" in given and config.patch_size == 14:
        given["image_size"] = (56, 224)[is_realistic]
    for name in ("depths", "block_repeats"):
        if isinstance(depths := vars(config).get(name), list | tuple) and not is_realistic:
            given[name] = [1] * len(depths)
    if isinstance(widths := vars(config).get("conv_dim"), list | tuple) and not is_realistic:
        given["conv_dim"] = [32] * len(widths)
    for name, item in vars(config).items():
        if name.endswith(("_token_id", "_token_index")) and type(item) is int and item > 3:
            given[name] = 1 if "pad" in name else 2
        elif isinstance(item, transformers.PretrainedConfig):
            given[name] = _shrunk(item, is_realistic, kept).to_dict()
    if config.is_encoder_decoder and getattr(config, "pad_token_id", None) is None:
        given["pad_token_id"] = 1
    if config.is_encoder_decoder and getattr(config, "decoder_start_token_id", None) is None:
        given["decoder_start_token_id"] = 2
    return type(config)(**given)


def _tokens(is_realistic: bool, variant: int) -> tuple[Tensor, Tensor]:
    """The last row is padded."""
    rows, length = ((2, 16), (3, 24), (4, 256), (3, 192))[2 * is_realistic + variant]
    mask = torch.ones(rows, length, dtype=torch.long)
    mask[-1, -length // 4 :] = 0
    return torch.randint(4, 256, (rows, length)), mask


def _batch(task: str, model: Any, is_realistic: bool, variant: int) -> tuple[dict[str, Tensor]]:
    config, (ids, mask) = model.config, _tokens(is_realistic, variant)
    rows, taken = len(ids), inspect.signature(model.forward).parameters
    if task == "image":
        vision = getattr(config, "vision_config", config)
        side = getattr(vision, "image_size", (64, 224)[is_realistic])
        sides = side[-2:] if isinstance(side, list | tuple) else (side, side)
        return ({"pixel_values": torch.randn(rows, 3, *sides), "labels": torch.randint(2, (rows,))},)
    if task in ("ctc", "speech"):
        labels = ids[:, : 4 + variant].contiguous()
        if "input_values" in taken:
            return ({"input_values": torch.randn(rows, 250 * ids.shape[1]), "labels": labels},)
        if bins := getattr(config, "num_mel_bins", 0):
            return ({"input_features": torch.randn(rows, bins, 2 * config.max_source_positions), "labels": labels},)
        encoder = getattr(config, "encoder_config", config)
        bins = getattr(encoder, "num_mel_bins", 0) or getattr(config, "feature_projection_input_dim", 80)
        return ({"input_features": torch.randn(rows, 8 * ids.shape[1], bins), "labels": labels},)
    return ({"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)},)


def _loss(model: nn.Module, batch: dict[str, Tensor]) -> Tensor:
    return model(**batch).loss


def _build(task: str, family: str, name: str, is_realistic: bool) -> Specimen:
    transformers.logging.set_verbosity_error()
    errors = list[Exception]()
    for kept in ATTEMPTS:
        try:
            specimen = _specimen(task, family, getattr(transformers, name), is_realistic, kept)
            with torch.no_grad():
                specimen.loss(copy.deepcopy(specimen.model), *specimen.batch(0)).item()
            return specimen
        except Exception as error:
            errors.append(error)
    raise errors[0]


def _specimen(task: str, family: str, cls: Any, is_realistic: bool, kept: Collection[str]) -> Specimen:
    config = _shrunk((cls.config_class or transformers.CONFIG_MAPPING[family])(), is_realistic, kept)
    with contextlib.suppress(AttributeError):
        config.is_decoder |= task == "causal"
    if family == "whisper" and not is_realistic:
        config.max_source_positions = 50
    with torch.device("meta"):
        if (count := cls(config).num_parameters()) > MAX_PARAMETERS[is_realistic]:
            raise ValueError(f"it still has {count:,} parameters")
    model = cls(config).float()
    return Specimen(model, _loss, functools.partial(_batch, task, model, is_realistic))


def builders() -> Iterator[tuple[str, Builder]]:
    seen = set[str]()
    for task, mapping in TASKS.items():
        for family, names in getattr(modeling_auto, f"MODEL_FOR_{mapping}_MAPPING_NAMES").items():
            if (name := names if isinstance(names, str) else names[0]) not in seen:
                seen.add(name)
                yield f"{task}/{family}", functools.partial(_build, task, family, name)
