import importlib.util
import re
from pathlib import Path

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

EXAMPLES = Path(__file__).parents[1] / "examples"

spec = importlib.util.spec_from_file_location("finetune", EXAMPLES / "finetune.py")
finetune = importlib.util.module_from_spec(spec)
spec.loader.exec_module(finetune)


@pytest.fixture(scope="module")
def tiny_gpt2(tmp_path_factory):
    """A folder with a random GPT-2 whose tokens are bytes. Its dropout is high, so that other masks would show."""
    folder = tmp_path_factory.mktemp("gpt2")
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=alphabet[0]).save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"vocab_size": len(alphabet), "n_positions": 640, "n_embd": 32, "n_layer": 1, "n_head": 2}
    config = GPT2Config(**sizes, resid_pdrop=0.3, embd_pdrop=0.3, attn_pdrop=0.3, bos_token_id=0, eos_token_id=0)
    GPT2LMHeadModel(config).save_pretrained(folder)
    return str(folder)


@pytest.mark.filterwarnings("error::foregrad.errors.FallbackWarning")
@pytest.mark.slow
def test_compiled_loss_falls_and_follows_eager_with_dropout_on(tiny_gpt2, tmp_path, capsys):
    torch.compiler.reset()  # other tests may have used up Dynamo's recompilations of GPT-2
    graphs_before = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    finetune.main(
        ["--model", tiny_gpt2, "--steps", "6", "--learning-rate", "0.01", "--compare", "--save", str(tmp_path)]
    )
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > graphs_before

    output = capsys.readouterr().out
    compiled, eager = ([float(loss) for loss in re.findall(rf"{run} (\d\S+)", output)] for run in ("foregrad", "eager"))
    assert len(compiled) == 6
    assert compiled == pytest.approx(eager, abs=1e-4)
    assert compiled[-1] < compiled[0] - 0.5
    assert float(re.search(r"largest difference: (\S+)", output)[1]) < 1e-4

    before, after = (GPT2LMHeadModel.from_pretrained(folder).lm_head.weight for folder in (tiny_gpt2, tmp_path))
    assert not torch.allclose(before, after)


def test_a_file_from_windows_reads_like_a_clean_one(tmp_path):
    path = tmp_path / "windows.txt"
    path.write_bytes("\ufeffcafé\r\nau lait\r\n".encode())
    assert finetune.read_text(path) == "café\nau lait\n"


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (None, "cannot read .*text.txt: No such file"),
        (b"", "text.txt is empty"),
        (b"\xef\xbb\xbf \r\n", "text.txt is empty"),
        (b"caf\xe9 au lait", "text.txt is not UTF-8"),
        (b"brief", "too short: it has 5 tokens, and a block needs 64"),
    ],
)
def test_unusable_text_is_refused_with_the_reason(content, complaint, tiny_gpt2, tmp_path):
    path = tmp_path / "text.txt"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(SystemExit, match=complaint):
        finetune.main([str(path), "--model", tiny_gpt2])


def test_blocks_longer_than_the_model_takes_are_refused(tiny_gpt2):
    with pytest.raises(SystemExit, match="at most 640 tokens"):
        finetune.main(["--model", tiny_gpt2, "--block-size", "641"])
