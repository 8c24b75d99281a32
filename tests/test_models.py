"""Whole models give eager's loss, gradients and buffers, with no graph left uncompiled.

The four large workloads run with fewer and narrower layers here. Set FOREGRAD_TEST_FULL=1 for their real sizes.
"""

import contextlib
import copy
import functools
import os

import pytest
import torch
import torch.nn.functional as F
import transformers
import workloads
from oracle import compiled_graphs, sampled, strict
from other_models import OTHER_MODELS
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from workloads import Loss, classify, label_input, model_tokens

SMALL = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}


def llama(dropout):
    config = transformers.LlamaConfig(vocab_size=99, num_key_value_heads=2, use_cache=False, **SMALL)
    return Loss(transformers.LlamaForCausalLM(config), model_tokens), (torch.randint(99, (2, 20)),)


def gpt2(dropout):
    rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.1 * dropout)
    config = transformers.GPT2Config(vocab_size=99, n_embd=32, n_layer=2, n_head=4, use_cache=False, **rates)
    return Loss(transformers.GPT2LMHeadModel(config), model_tokens), (torch.randint(99, (2, 20)),)


def bert(dropout):
    rates = dict.fromkeys(("hidden_dropout_prob", "attention_probs_dropout_prob"), 0.1 * dropout)
    model = transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=99, **SMALL, **rates))
    return Loss(model, label_input), (torch.randint(99, (3, 20)), torch.randint(2, (3,)))


def resnet18(dropout):
    config = transformers.ResNetConfig(layer_type="basic", depths=[1, 1], hidden_sizes=[8, 16], embedding_size=8)
    model = transformers.ResNetForImageClassification(config)
    return Loss(model, label_input), (torch.randn(4, 3, 32, 32), torch.randint(2, (4,)))


def vision_transformer(dropout):
    model = transformers.ViTForImageClassification(transformers.ViTConfig(image_size=16, patch_size=4, **SMALL))
    return Loss(model, label_input), (torch.randn(3, 3, 16, 16), torch.randint(2, (3,)))


def encoder_decoder(dropout):
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 1, "num_heads": 4}
    config = transformers.T5Config(vocab_size=99, decoder_start_token_id=0, use_cache=False, **sizes)
    model = transformers.T5ForConditionalGeneration(config)
    return Loss(model, label_input), (torch.randint(99, (2, 12)), torch.randint(99, (2, 7)))


class GraphAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.project, self.score, self.head = nn.Linear(6, 16), nn.Linear(32, 1), nn.Linear(16, 3)

    def forward(self, x, edges, labels):
        h, (source, target) = self.project(x), edges
        weight = F.leaky_relu(self.score(torch.cat([h[source], h[target]], 1))).exp()
        total = h.new_zeros(len(h), 1).index_add_(0, target, weight)
        gathered = torch.zeros_like(h).scatter_add_(0, target[:, None].expand(-1, 16), h[source] * weight)
        return F.cross_entropy(self.head(F.elu(gathered / (total + 1e-6))), labels, label_smoothing=0.1)


def graph_network(dropout):
    return GraphAttention(), (torch.randn(30, 6), torch.randint(30, (2, 90)), torch.randint(3, (30,)))


class Assorted(nn.Module):
    def __init__(self):
        super().__init__()
        self.image = nn.Sequential(nn.Conv2d(2, 8, 3), nn.GroupNorm(2, 8), nn.SiLU(), nn.Upsample(scale_factor=2))
        self.pool = nn.Sequential(nn.InstanceNorm2d(8, track_running_stats=True), nn.AvgPool2d(4), nn.Flatten(2))
        self.recurrent = nn.LSTM(4, 8, batch_first=True)
        self.attention = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)

    def forward(self, x):
        return self.attention(self.recurrent(self.pool(self.image(x)))[0]).amax(1)


def assorted_layers(dropout):
    return Loss(Assorted(), classify), (torch.randn(3, 2, 6, 6), torch.randint(8, (3,)))


def relative_error(want, got):
    want, got = (torch.cat([tensor.detach().double().flatten() for tensor in side]) for side in (want, got))
    return ((got - want).norm() / want.norm()).item()


def check_model(build, dropout, entry, bound=1e-4):
    model, inputs = build(dropout)
    torch.compiler.reset()

    def train(wrap):
        own, own_inputs = copy.deepcopy((model, inputs))
        torch.manual_seed(1)
        # Only when traced does BERT make a mask, which a GPU's fused attention refuses. Its dropout would differ.
        with sdpa_kernel(SDPBackend.MATH) if build is bert and dropout else contextlib.nullcontext():
            loss = wrap(own)(*own_inputs)
        loss.backward()
        return [loss], [t.grad for t in (*own.parameters(), *own_inputs) if t.grad is not None], [*own.buffers(), loss]

    with compiled_graphs() as graphs:
        results = train(lambda own: strict(own, entry))
    count = len(graphs) - sum(bool(node.body) for graph in graphs for node in graph.graph.nodes)
    assert count == 2 or (entry == "dynamo" and count > 2)  # Dynamo splits GPT-2 where it logs
    for want, got in zip(train(lambda own: own), results, strict=True):
        assert relative_error(want, got) < bound


@pytest.mark.parametrize(
    ("name", "dropout"),
    [(name, False) for name in workloads.WORKLOADS if name != "pinn"] + [("gpt2", True), ("bert", True)],
)
@pytest.mark.slow
def test_workload(name, dropout):
    reduced = {} if os.environ.get("FOREGRAD_TEST_FULL") else {f.__name__: f for f in (llama, gpt2, bert, resnet18)}
    # In resnet18, rounding flips ReLUs.
    check_model((workloads.WORKLOADS | reduced)[name], dropout, "dynamo", 3e-2 if name == "resnet18" else 1e-4)


@pytest.mark.parametrize("name", sampled(sorted(OTHER_MODELS), 1))
@pytest.mark.slow
def test_model_beside_the_workloads(name):
    size = "cpu" if os.environ.get("FOREGRAD_TEST_FULL") else "tiny"
    check_model(functools.partial(OTHER_MODELS[name], size=size), False, "dynamo")


@pytest.mark.parametrize("build", sampled([vision_transformer, graph_network, encoder_decoder], 2))
@pytest.mark.slow
def test_other_model_behind_dynamo(build):
    check_model(build, True, "dynamo")


@pytest.mark.parametrize("build", sampled([llama, gpt2, bert, resnet18, graph_network, assorted_layers], 4))
@pytest.mark.slow
def test_model_traced_directly(build, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "enabled", build is not assorted_layers)  # its LSTM falls back
    check_model(build, True, "direct")
