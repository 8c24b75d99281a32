import re
import runpy
import string
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from oracle import compiled_variants


@pytest.mark.slow
@pytest.mark.filterwarnings("error::foregrad.errors.FallbackWarning")
def test_trainer_follows_eager_on_batches_of_varying_length(tmp_path, capsys):
    pieces = [prefix + letter for prefix in ("", "##") for letter in string.ascii_lowercase]
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *pieces]
    tokenizer = transformers.DistilBertTokenizer(vocab={piece: index for index, piece in enumerate(vocabulary)})
    tokenizer.save_pretrained(tmp_path)
    sizes = {"vocab_size": len(vocabulary), "dim": 32, "hidden_dim": 48, "n_layers": 1, "n_heads": 2}
    transformers.DistilBertModel(transformers.DistilBertConfig(**sizes, initializer_range=0.3)).save_pretrained(
        tmp_path
    )

    torch.compiler.reset()
    main = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "trainer.py"))["main"]
    with compiled_variants() as variants:
        main(["--model", str(tmp_path), "--steps", "9"])
    pairs = re.findall(r"foregrad (\S+)  eager (\S+)", capsys.readouterr().out)
    assert len(pairs) == 9 + 3
    assert [float(ours) for ours, _ in pairs] == pytest.approx([float(theirs) for _, theirs in pairs], abs=1e-4)
    assert 2 <= len(variants) <= 4  # training and evaluation, each for one shape and then for all


@pytest.mark.parametrize("imports", ["foregrad, accelerate", "accelerate, foregrad"])
def test_accelerate_knows_the_name_in_either_order_of_imports(imports):
    settings = "accelerate.utils.TorchDynamoPlugin('foregrad').to_kwargs()"
    program = f"import {imports}; assert {settings}['backend'] == 'foregrad'"
    subprocess.run([sys.executable, "-c", program], check=True)
