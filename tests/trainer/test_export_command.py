"""What `offramp export` says of a run that did not finish."""

import pytest

from offramp.errors import OfframpError
from offramp_controller.policies.bundle import Bundle, bundle_path
from offramp_trainer import commands, export
from offramp_trainer.checkpoint import Checkpoint
from offramp_trainer.learners.bilevel.learner import BilevelSettings
from offramp_trainer.plan import Plan
from worlds import plain

SITE = plain({"discipline": "shares"}, {"cpu": "shares"}, duration_s=100)


def save_run(folder, update, best_update):
    plan = Plan(BilevelSettings(updates=8000), scenario=SITE)
    Checkpoint(plan, update, {}, plan.learner().model.state_dict(), 0.0, best_update).save(folder)


@pytest.mark.parametrize("update", [0, 1000])  # the first validation is at 2,000
def test_a_run_that_has_kept_nothing_learnt_replaces_no_bundle(tmp_path, update):
    save_run(tmp_path, update, best_update=0)
    (out := tmp_path / "kept.onnx").write_text("old")
    with pytest.raises(OfframpError, match=f"unfinished, at update {update:,} of 8,000.*--resume"):
        commands.export(tmp_path, out)
    assert out.read_text() == "old"


@pytest.mark.parametrize("update", [3000, 8000])
def test_only_a_finished_run_is_offered_for_serving(tmp_path, capsys, monkeypatch, update):
    def made_at_once(checkpoint):  # other tests make real bundles, which takes long
        shipped = Bundle.read(bundle_path("bilevel")).metadata
        return b"new", shipped.model_copy(update={"updates": checkpoint.best_update}), 1

    monkeypatch.setattr(export, "make_bundle", made_at_once)
    save_run(tmp_path, update, best_update=2000)
    commands.export(tmp_path, tmp_path / "new.onnx")
    said = capsys.readouterr().out
    assert (tmp_path / "new.onnx").read_bytes() == b"new"
    assert ("at update 3,000 of 8,000. This is its model of update 2,000" in said) == (
        update < 8000
    )
    assert ("Serve it with" in said) == (update == 8000)
