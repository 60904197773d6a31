"""How the command line's arguments, and a directory, name models."""

import pytest

from roiserve.core.errors import ModelError
from roiserve.engines.model_sources import named_source, sources_in
from roiserve.engines.plan import PlanOptions

AUTO = PlanOptions()


def test_a_name_is_given_unless_the_whole_argument_is_a_path(model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "lr=0.1").symlink_to(model_folder)
    for argument, name, folder in [
        (f"mine={model_folder}", "mine", "seeded"),
        ("lr=0.1", "lr=0.1", "lr=0.1"),
        ("best=lr=0.1", "best", "lr=0.1"),
        ("voc=rfcn-voc", "voc", "rfcn-voc"),
    ]:
        source = named_source(argument, AUTO)
        assert (source.name, source.path.name) == (name, folder)
    for argument, cause in [
        ("=rfcn-voc", "NAME=PATH"),
        ("mine=", "NAME=PATH"),
        ("a\nb=rfcn-voc", "NAME=PATH"),
        ("mine=absent", "absent is neither"),
        ("runs/lr=0.2", "runs/lr=0.2 is neither"),
    ]:
        with pytest.raises(ModelError, match=cause):
            named_source(argument, AUTO)


def test_only_visible_subfolders_are_models_and_any_name_is_text(tmp_path):
    for name in ("b", "a", ".copying", "..data", "lost+found", "caf\udce9\n"):
        (tmp_path / name).mkdir()
    (tmp_path / "README").touch()
    assert [one.name for one in sources_in(tmp_path, AUTO)] == ["a", "b", "caf\\udce9\\n"]
    with pytest.raises(ModelError, match=r"cannot read --model-dir .*No such file"):
        sources_in(tmp_path / "absent", AUTO)
