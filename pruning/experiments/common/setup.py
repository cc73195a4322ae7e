"""What every experiment starts with: a model, and the data that belongs to it."""

import dataclasses
import functools
import inspect
import logging
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import gin
import keras

from unitprune import backend, data
from unitprune.data import sources
from unitprune.experiments.common import provenance
from unitprune.graph.groups import discovery
from unitprune.graph.groups.structure import Group, Structure
from unitprune.graph.surgery import planning
from unitprune.graph.surgery.plan import Plan
from unitprune.graph.tracing import tracer
from unitprune.inputs.examples import Examples
from unitprune.methods import masks
from unitprune.methods.repair import biases
from unitprune.methods.statistics.activations import Collector
from unitprune.models import arch, model_defs, model_load
from unitprune.training import distribution
from unitprune.utils import checks, files
from unitprune.utils.workers import Workers

Options = Mapping[str, Any] | None

# The experiments' arguments that gin does not bind.
PYTHON_ONLY = ["outdir", "data_options", "model_options"]

_CACHE_BYTES = 64 * 2**20

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Setup:
    """A model with its data.

    Attributes:
        structure: The model's structure.
        datasets: The data.
        trained: Whether the weights were loaded, and not drawn at random.
        arguments: The arguments that the model was built from, if it was built.
        added_biases: The layers that were given a bias for bias propagation.
    """

    structure: Structure
    datasets: data.Datasets
    trained: bool
    arguments: Mapping[str, Any]
    added_biases: tuple[str, ...]

    @property
    def model(self) -> keras.Model:
        """The model."""
        return self.structure.model

    @property
    def workers(self) -> Workers:
        """The processes that work on it."""
        return distribution.workers_of(self.model.distribute_strategy)

    @functools.cached_property
    def examples(self) -> dict[str, Examples]:
        """The four fixed datasets by name, ready for the engine."""
        found = {}
        for name, part in self.datasets.parts.items():
            if name != "dataset_train":
                batches = LazyDataset(self.datasets.streamed, name)
                examples = Examples(
                    self.model, batches, part.count, workers=self.workers
                )
                found[name] = examples.cached(_CACHE_BYTES)
        return found

    @functools.cached_property
    def collector(self) -> Collector:
        """Measures the model on the scoring subset."""
        return Collector(self.structure, self.examples["subset_val"])

    def summary(self) -> str:
        """One line on the model and the data."""
        info, parts = self.datasets.info, self.datasets.parts
        return (
            f"Model: {self.model.name}, {self.model.count_params():,} parameters. "
            f"Data: {info.name}, {parts['dataset_train'].count:,} training images of "
            f"shape {info.image_shape}, {len(info.class_names)} classes."
        )

    def describe(self) -> str:
        """The model's name, the arguments that it was built from, and its layers."""
        network = self.structure.network
        arguments = [f"{k.split('.')[-1]}={v!r}" for k, v in self.arguments.items()]
        layers = dict.fromkeys(map(network.name, network.nodes))
        title = ", ".join([self.model.name, *arguments])
        return f"Model: {title}\nLayers: {', '.join(layers)}"

    def plan(self) -> Plan:
        """What the model's masks keep now."""
        return planning.plan_of(
            self.structure, masks.current(self.structure), self.added_biases
        )

    def model_settings(self) -> dict[str, Any]:
        """What identifies the model, as it is now."""
        settings = {"the architecture": provenance.architecture(self.structure.network)}
        if self.trained:
            settings["the model's weights"] = provenance.weights(self.model)
        return {**self.arguments, **settings}

    def settings(self, *sampling: str) -> dict[str, Any]:
        """What identifies the model and the data, with these fields of its sampling."""
        return {**self.data_settings(*sampling), **self.model_settings()}

    def data_settings(self, *sampling: str) -> dict[str, Any]:
        """What identifies the data, with these fields of its sampling."""
        datasets, info = self.datasets, self.datasets.info
        return {
            **{name: getattr(datasets.sampling, name) for name in sampling},
            "dataset_name": info.name,
            "scaling": info.scaling,
            "image_size": info.image_shape[0],
            "the data": files.digest([datasets.fingerprint(), info.class_names]),
        }

    def batch_settings(self) -> dict[str, Any]:
        """What else the training batches depend on, apart from the seed."""
        sampling, chosen = self.datasets.sampling, self.datasets.info.augmentation
        return {
            "batch_size": sampling.batch_size,
            "shuffle_size": sampling.shuffle_size,
            **({} if chosen is None else {"augmentation": chosen}),
        }

    def with_biases(self, among: Iterable[Group]) -> "Setup":
        """This, or one whose model has the biases that these groups' means need."""
        among = list(among)
        if not biases.lacking_bias(self.structure, among):
            return self
        examples = self.examples["subset_val"]
        structure, added = biases.with_biases(self.structure, among, examples)
        _log.info("Added a bias to %s, to take the means.", checks.listing(added))
        all_added = (*self.added_biases, *added)
        return dataclasses.replace(self, structure=structure, added_biases=all_added)


class LazyDataset:
    """A dataset that is opened at its first use, and gives a new pass at each."""

    def __init__(self, open_dataset: Callable[..., Iterable[Any]], *arguments: Any):
        self._open = functools.cache(lambda: open_dataset(*arguments))

    def __iter__(self) -> Any:
        return iter(self._open())


def prepare(
    dataset_name: sources.Dataset | None,
    model_dir: files.PathLike | None,
    seed: int,
    data_options: Options,
    model_options: Options,
    default_dataset: str = "cifar10",
    strategy: distribution.Choice = None,
    quiet: bool = False,
) -> Setup:
    """Opens the data, then loads or builds the model.

    Args:
        dataset_name: None means the stored model's own, or else `default_dataset`.
        model_dir: The stored model, in place of `get_model.load_path`.
        seed: For the initial weights, dropout and the data.
        data_options: Arguments of `get_datasets`. They win over its gin bindings.
        model_options: Likewise for `get_model`.
        default_dataset: See `dataset_name`.
        strategy: Where the model's variables live.
        quiet: Whether to leave out the line of the log on the model and the data.
    """
    checks.seed(seed)
    given = dict(model_options or {})
    if model_dir is not None:
        given["load_path"] = model_dir
    wanted = {**gin.get_bindings(model_load.get_model), **given}
    path = wanted.get("load_path")
    stored = None if path is None else model_load.Stored.find(path)
    recorded = stored.record.dataset if stored and stored.record else None
    options = {**(data_options or {}), "seed": seed}
    names = [dataset_name, wanted.get("dataset_name")]
    if stored and not recorded and "folder" in names:
        # Trained elsewhere, most likely on what Keras's loader gave it.
        resize = gin.get_bindings(data.get_datasets).get("resize")
        options.setdefault("resize", resize or "stretch")
    datasets = _open_data(names, default_dataset, recorded, options)
    keras.utils.set_random_seed(seed)
    with backend.within(distribution.find_strategy(strategy)):
        model = model_load.get_model(**given, dataset_info=datasets.info)
    network = tracer.trace_at(model, [datasets.info.image_shape])
    arguments = {} if stored else _arguments(wanted.get("model_arch_name"))
    setup = Setup(
        structure=discovery.find_groups(network),
        datasets=datasets,
        trained=bool(stored or wanted.get("vgg16_weights")),
        arguments=arguments,
        added_biases=stored.added_biases() if stored else (),
    )
    if not quiet:
        _log.info("%s", setup.summary())
    return setup


def _arguments(name: Any) -> dict[str, Any]:
    """What a model is built from. Defaults count, so binding one changes nothing."""
    parameters = inspect.signature(arch.generic_convnet).parameters
    bound = arch.bound_arguments()
    values = {
        f"generic_convnet.{key}": bound.get(key, parameter.default)
        for key, parameter in parameters.items()
        if key not in ("input_shape", "name")
    }
    takes_them = name is None or (isinstance(name, str) and name in model_defs.ARCHS)
    return provenance.plain({"model_arch_name": name, **(values if takes_them else {})})


def _open_data(
    names: list[Any],
    default_name: str,
    recorded: data.DatasetInfo | None,
    options: dict[str, Any],
) -> data.Datasets:
    """Opens the dataset that `names` or gin ask for, as it was `recorded` in a run."""
    bound = gin.get_bindings(data.get_datasets)
    for key, value in options.items():
        if bound.get(key, value) != value:
            _log.warning(
                "`get_datasets.%s` gives way to the experiment's %r.", key, value
            )
    wanted = {**bound, **options}
    given = filter(None, [*names, wanted.get("dataset_name")])
    asked = {str(sources.name_of(each)): each for each in given}
    for each in asked.values():
        sources.find_source(each)
    if len(asked) > 1:
        first, second, *_ = asked
        raise ValueError(f"`dataset_name` is bound to both {first!r} and {second!r}.")
    wanted["dataset_name"], dataset = next(iter(asked.items()), (None, None))
    if recorded is None:
        options["dataset_name"] = dataset or default_name
        return data.get_datasets(**options)
    inherited: dict[str, Any] = {
        "dataset_name": recorded.name,
        "scaling": recorded.scaling,
        "image_size": recorded.image_shape[0],
        "resize": recorded.resize,
        "channels": recorded.image_shape[2],
    }
    for key, value in inherited.items():
        if wanted.get(key) not in (None, value):
            raise ValueError(
                f"The model was trained with `{key}` {value!r}, which conflicts with "
                f"{wanted[key]!r}. Leave `{key}` out: the run folder gives it."
            )
    if wanted.get("data_dir") is None:
        options["data_dir"] = recorded.data_dir
    if wanted.get("augmentation") is None:
        options["augmentation"] = recorded.augmentation
    inherited["dataset_name"] = dataset or recorded.name
    datasets = data.get_datasets(**{**options, **inherited})
    if datasets.info.class_names != recorded.class_names:
        raise ValueError(
            "The model was trained on the classes "
            f"{checks.listing(recorded.class_names)}, but the data has "
            f"{checks.listing(datasets.info.class_names)}. Set `get_datasets.data_dir` "
            "to the data that it was trained on."
        )
    return datasets
