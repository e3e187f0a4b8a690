"""Makes a bundle from a checkpoint, and refuses to if it acts differently from the torch model."""

import logging
import warnings
from pathlib import Path
from statistics import fmean
from typing import Any

import onnx
import torch

from offramp.errors import OfframpError
from offramp.files import read_bytes, write_atomically
from offramp_controller.policies import named_bundle
from offramp_controller.policies.bundle import (
    METADATA_KEY,
    Bundle,
    Metadata,
    bundle_path,
    open_session,
)
from offramp_sim.engine.simulation import simulate
from offramp_sim.run import Run
from offramp_sim.seeds import VALIDATION_SEEDS
from offramp_trainer.checkpoint import Checkpoint
from offramp_trainer.learners.base import Inputs, Learner

_EVALUATION_SEEDS = VALIDATION_SEEDS[-3:]
_EVALUATION_TASKS = 12_500


def to_onnx(learner: Learner, example: Inputs) -> onnx.ModelProto:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        program = torch.onnx.export(
            learner.model.eval(),
            tuple(torch.from_numpy(array) for array in example.values()),
            input_names=list(example),
            output_names=list(learner.outputs),
            dynamic_shapes=learner.dynamic_shapes(),
            external_data=False,
            # The weights keep their names, for `load_weights`. ONNX Runtime optimises on loading.
            optimize=False,
            verbose=False,
        )
    assert program is not None
    model: onnx.ModelProto = program.model_proto
    graph = model.graph
    # The exporter records stack traces here, with the paths of the machine that it ran on.
    values = (*graph.input, *graph.output, *graph.value_info, *graph.initializer)
    parts: list[Any] = [graph, *graph.node, *values]
    for part in parts:
        del part.metadata_props[:]
        part.doc_string = ""
    return model


def check_parity(learner: Learner, model: onnx.ModelProto, batches: list[Inputs]) -> int:
    """Returns the number of states checked."""
    session, checked = open_session(model.SerializeToString()), 0
    for inputs in batches:
        shape = next(iter(inputs.values())).shape
        try:
            outputs = session.run(list(learner.outputs), inputs)
        except Exception as error:  # ONNX Runtime's errors share no base class
            raise OfframpError(f"the export does not run on inputs of {shape}: {error}") from None
        if wrong := learner.disagreements(inputs, outputs):
            raise OfframpError(
                f"the export and the trained model disagree in {wrong} of {shape[0]} states"
            )
        checked += shape[0]
    return checked


def _with_metadata(model: onnx.ModelProto, metadata: Metadata) -> bytes:
    # Left out where it has its default, so that daemons that do not know the key can serve it.
    omitted = {"feature_version"} if metadata.feature_version == 1 else set()
    onnx.helper.set_model_props(model, {METADATA_KEY: metadata.model_dump_json(exclude=omitted)})
    content: bytes = model.SerializeToString()
    return content


def make_bundle(checkpoint: Checkpoint) -> tuple[bytes, Metadata, int]:
    """The bundle, its metadata, and the number of states on which it agreed with torch."""
    plan, learner = checkpoint.plan, checkpoint.plan.learner()
    scenario = plan.evaluation_scenario
    torch.set_num_threads(1)
    learner.model.load_state_dict(checkpoint.best_model)
    batches = learner.recorded_inputs(plan.validation())
    model = to_onnx(learner, batches[0])
    checked = check_parity(learner, model, batches)
    metadata = Metadata(
        kind=plan.kind,
        features=plan.feature_names,
        feature_version=plan.feature_version,
        weights=scenario.weights,
        scenario="mixture" if plan.is_randomized else scenario.name,
        seed=plan.seed,
        updates=checkpoint.best_update,
        terminals=learner.terminals,
        nodes=learner.nodes,
    )
    bundle = Bundle(_with_metadata(model, metadata), "the export")
    policy = named_bundle(bundle, "the export").policy
    runs = [Run(scenario, seed).shortened(_EVALUATION_TASKS) for seed in _EVALUATION_SEEDS]
    results = [simulate(run, policy) for run in runs]
    evaluation = {
        key: fmean(getattr(figures, key) for figures in results)
        for key in ("drop_rate", "cost", "load_cv", "local_share")
    }
    where = f"{scenario.name}, with generated tasks" if plan.log_digest else scenario.name
    metadata = metadata.model_copy(update={"evaluated_on": where, "evaluation": evaluation})
    return _with_metadata(model, metadata), metadata, checked


def export(run: Path, out: Path) -> tuple[Metadata, int]:
    content, metadata, checked = make_bundle(Checkpoint.load(run))
    write_atomically(out, content)
    return metadata, checked


def load_weights(learner: Learner, bundle: str) -> None:
    """Set a learner's model, and any copies of it, to a bundle's. One shared actor fits many."""
    content = read_bytes(bundle_path(bundle))
    kind = Bundle(content, bundle).metadata.kind
    if kind != learner.kind:
        raise OfframpError(f"{bundle} is a {kind} bundle, so it cannot start a {learner.kind} run")
    stored = {tensor.name: tensor for tensor in onnx.load_from_string(content).graph.initializer}
    with torch.no_grad():
        for name, weights in learner.model.state_dict().items():
            try:
                weights.copy_(torch.tensor(onnx.numpy_helper.to_array(stored[name])))
            except (KeyError, RuntimeError):
                raise OfframpError(f"the network of {bundle} does not fit this run's") from None
    learner.copy_to_targets()
