"""Every host's example runs as written, and learns."""

import contextlib
import io
import math
import re
import runpy
import sys
from unittest import mock

import pytest
from hosts.common import EXAMPLES, THIRD_PARTY_WARNINGS
from hosts.ranks import Ranks

SCOPES = []  # Freeing a gloo group just after its last collective can deadlock inside torch.


@THIRD_PARTY_WARNINGS
def output_of(name, *arguments):
    with contextlib.redirect_stdout(io.StringIO()) as output, mock.patch.object(sys, "argv", [name, *arguments]):
        SCOPES.append(runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__"))
    return output.getvalue()


def assert_learns(output):
    first, last = map(float, re.search(r"loss (\S+) -> (\S+)", output).groups())
    assert last < 0.8 * first


@THIRD_PARTY_WARNINGS
@pytest.mark.parametrize("name", ["hugging_face_trainer", "hugging_face_accelerate", "lightning_module", "jax_optax"])
def test_in_one_process(name):
    assert_learns(output_of(name))


def test_word_vectors_beat_chance():
    assert float(re.search(r"loss (\S+)", output_of("word_vectors")).group(1)) < math.log(4) - 0.03


@pytest.mark.parametrize("name", ["ddp", "fsdp2", "tensor_parallel", "zero"])
def test_on_two_ranks(name, tmp_path):
    with contextlib.closing(Ranks(2)) as ranks:  # An example ends its process group.
        assert_learns(ranks.run(output_of, name, str(tmp_path))[0])
    assert (tmp_path / ".metadata").exists() == (name == "fsdp2")
