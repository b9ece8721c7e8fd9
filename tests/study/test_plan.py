import contextlib
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dwindle.study.search.study_file import BUILT_IN, OWN_KEYS, read_study
from dwindle.study.settings import OPTIONS

ADAMW = "\n[optimizers.AdamW]\n"


def read(text, encoding="utf-8"):
    Path("s.toml").write_bytes(text.encode(encoding))
    return read_study("s.toml")


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_built_in_study_can_be_copied(ask, name):
    assert read(ask("study", name, "--show")).panels == read_study(name).panels


def test_figure_2_is_the_papers_grid():
    panels = read_study("figure2").panels
    expected = [("SGDW", "l2", 1), ("SGDW", "decay", 1), ("Adam", "l2", 0.1), ("AdamW", "decay", 0.1)]
    decays = [0, *(0.001 * 2.0**power for power in range(-5, 5))]
    for panel, (name, unit, scale) in zip(panels, expected, strict=True):
        shared = {(c.optimizer, c.unit, c.depth, c.width, c.epochs, c.batch_size, c.schedule) for c in panel.cells}
        assert shared == {(name, unit, 26, 64, 100, 128, "cosine")}
        grid = sorted((scale * 2.0**-power, decay) for power in range(11) for decay in decays)
        assert sorted((cell.lr, cell.amount) for cell in panel.cells) == [pytest.approx(cell) for cell in grid]


def test_lists_are_crossed_and_an_optimizers_own_settings_win():
    text = "[grid]\nlr = [0.2, 0.1]\ndecay = [0, 0.1]\nepochs = [1, 2]\nfirst_cycle = [1, 2]\n"
    study = read(text + "[optimizers.adamwr]\nepochs = 3\n[optimizers.Mine]\noptimizer = 'Adam'\nl2 = 0.5")
    titles = ["adamwr, first_cycle 1.0", "adamwr, first_cycle 2.0", "Mine, epochs 1", "Mine, epochs 2"]
    assert [panel.title for panel in study.panels] == titles
    assert [(cell.lr, cell.decay, cell.l2) for cell in study.panels[3].cells] == [(0.1, None, 0.5), (0.2, None, 0.5)]
    assert len(study.panels[0].cells) == 4


def test_a_file_as_people_save_and_type_it():
    typed = "epochs=30.0 # note\r\nlr = [1e-2, 1, 0.01,]\r\nschedule = 'Cosine'\r\n[optimizers.AdamW]"
    assert read(typed, "utf-8-sig").panels == read("epochs = 30\nlr = [0.01, 1.0]" + ADAMW).panels
    with pytest.raises(ValueError, match="save it as UTF-8"):
        read(typed, "utf-16")


def test_data_is_found_beside_the_file():
    Path("far/photos").mkdir(parents=True)
    Path("far/s.toml").write_text("data = 'photos'" + ADAMW)
    assert read_study("far/s.toml").panels[0].cells[0].data == str(Path("far/photos").absolute())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("epochs = 3\nlr = [0.1" + ADAMW, "not valid TOML: Unclosed array (at line 3"),
        ("\nepoch = 3" + ADAMW, "line 2: epoch is not a setting: did you mean epochs?"),
        ("lr = 0.1" + ADAMW + "lr = [0.1, -1]", "line 3: lr in [optimizers.AdamW] must be above 0, not -1"),
        ("[grid]\nlr = ['1e-3']" + ADAMW, "line 2: lr in [grid] is the text '1e-3'"),
        ("epochs = 2.5" + ADAMW, "line 1: epochs must be a whole number"),
        ("epochs = true" + ADAMW, "line 1: epochs must be a number"),
        ("decay = []" + ADAMW, "line 1: decay is an empty list"),
        (ADAMW + "decay = 0.1\nl2 = 0.1", "line 4: l2 in [optimizers.AdamW] and decay both give the decay"),
        ("\n[optimizers.AdmW]", "line 2: AdmW in [optimizers] is not an optimizer: did you mean AdamW?"),
        ("optimizers = ['AdamW']", "line 1: optimizers must be written as a table"),
        ("lr = 0.1", "optimizers is missing"),
        (ADAMW + "seeds = [1]", "line 3: seeds in [optimizers.AdamW] belongs at the top"),
        ("seed = 1" + ADAMW, "line 1: seed is written seeds"),
        ("lr = 1\n[grid]\nlr = [2]" + ADAMW, "line 3: lr in [grid] is also at the top"),
        ("decay = 0.1" + ADAMW + "l2 = 0.1", "line 1: decay has no effect"),
        (ADAMW + "first_cycle = 3", "line 3: first_cycle in [optimizers.AdamW] has no effect"),
        ("data = 'cifar'" + ADAMW, "line 1: data is not one of digits, cifar10"),
        ("version = 2" + ADAMW, "line 1: version is 2"),
        ("".join(f"{key} = {[*range(1, 100)]}\n" for key in ("lr", "l2", "seeds")) + ADAMW, "over 100,000 runs"),
        ("validation = 0" + ADAMW, "set validation above 0"),
        ("[optimizers.AdamW]\n[optimizers.AdamWR]\ncycle_mult = 1.0001", "[optimizers.AdamWR] of s: cycle_mult"),
    ],
    ids=lambda value: value[-30:],
)
def test_a_mistake_is_named_with_its_place_before_any_run(refusal, text, message):
    Path("s.toml").write_text(text)
    assert message in refusal("study", "s.toml")
    assert not Path("runs").exists()


def test_a_misspelled_built_in_study(refusal):
    assert "did you mean figure2-small?" in refusal("study", "fig2-small")


VALUES = st.sampled_from(
    ["0", "-1", "3", "0.5", "1e400", "9" * 400, "nan", "true", "''", "'x'", "{}", "{a = 1}", "2020-01-01"]
)


@given(
    st.dictionaries(st.sampled_from([*OPTIONS, *OWN_KEYS]), VALUES | VALUES.map("[{}]".format), min_size=1, max_size=2),
    st.booleans(),
)
def test_any_values_are_taken_or_refused_with_a_message(settings, inside):
    lines = "\n".join(f"{key} = {value}" for key, value in settings.items())
    with contextlib.suppress(ValueError):
        assert read(ADAMW + lines if inside else lines + ADAMW).panels
