import pytest

from unitprune import recipes
from unitprune.recipes import Modifier
from unitprune.recipes import ScheduledModifierManager as Manager

RECIPE = """\
version: 1.1.0
__metadata__: {note: eval(nothing)}
end: eval(epochs * share)
epochs: &epochs 10
share: 0.5
rate: 8e-5
kind: 2:4
names: ['re:conv.*', dense.weight]

training_modifiers:
  - !EpochRangeModifier
    start_epoch: 0
    end_epoch: *epochs
  - !LearningRateModifier
    lr_class: MultiStepLR
    lr_kwargs: {milestones: [eval(end), 08], gamma: 0.1}
    init_lr: eval(rate)
    start_epoch: 0

pruning_modifiers:
  - !LegacyGMPruningModifier
    params: eval(names)
    init_sparsity: 0.5
    final_sparsity: 0.5
    start_epoch: 0
    end_epoch: eval(end)
    update_frequency: -1
    mask_type: eval(kind)
    log_types: __ALL__
"""
RANGE = "modifiers:\n  - !EpochRangeModifier\n    start_epoch: 0\n    end_epoch: {}\n"
GM = "params: [], init_sparsity: 0, start_epoch: 0, end_epoch: 2, update_frequency: 1"
EVERY = [
    "!EpochRangeModifier {start_epoch: 0, end_epoch: 3}",
    f"!GMPruningModifier {{{GM}, final_sparsity: {{0.9: [b], 0.5: ['re:.*']}}}}",
    f"!MagnitudePruningModifier {{{GM}, final_sparsity: 0.5, mask_type: [1, 4]}}",
    f"!GlobalMagnitudePruningModifier {{{GM}, final_sparsity: 1e-5}}",
    f"!StructuredPruningModifier {{{GM}, final_sparsity: .5, param_groups: [[a, b]]}}",
    "!ConstantPruningModifier {params: __ALL__}",
    "!SetLearningRateModifier {learning_rate: 0.1, end_epoch: 50}",
    "!SetWeightDecayModifier {weight_decay: 0}",
    "!LearningRateModifier {lr_class: ExponentialLR, lr_kwargs: {gamma: 0.9}, "
    "init_lr: 1, start_epoch: 0}",
    "!LearningRateFunctionModifier {lr_func: cosine, init_lr: 1, final_lr: 0, "
    "start_epoch: 0, end_epoch: 1}",
    "!TrainableParamsModifier {params: ['1e3', '010'], trainable: no}",
    "!DistillationModifier",
    "!SparsificationLoggingModifier {start_epoch: 0}",
]


def end_of(expression, variables=""):
    return (
        Manager.from_yaml(variables + RANGE.format(expression)).modifiers[0].end_epoch
    )


def test_variables_anchors_and_numbers():
    manager = Manager.from_yaml(RECIPE)
    pruning, length, rate = manager.modifiers

    assert type(pruning) is recipes.GMPruningModifier
    assert (pruning.end_epoch, pruning.mask_type) == (5, "2:4")
    assert pruning.params == ["re:conv.*", "dense.weight"]
    assert (length.end_epoch, manager.max_epochs) == (10, 10)
    assert (rate.init_lr, rate.lr_kwargs["milestones"]) == (8e-5, [5, 8])


@pytest.mark.parametrize(
    "overrides",
    [
        {"share": 0.3, "rate": "1e-3", "names": ["a", "b"]},
        '{"share": 0.3, "rate": 1e-3, "names": ["a", "b"]}',
        "share=0.3,rate=1e-3, names=[a,b]",
    ],
)
def test_overrides_come_before_evaluation(overrides):
    pruning, _, rate = Manager.from_yaml(RECIPE, overrides).modifiers

    assert (pruning.end_epoch, rate.init_lr, pruning.params) == (3, 1e-3, ["a", "b"])


def test_an_override_reaches_the_aliases_of_its_variable():
    assert Manager.from_yaml(RECIPE, "epochs=20").max_epochs == 20


def test_an_undeclared_override_is_refused():
    with pytest.raises(ValueError, match=r"cannot override `epoch`.*'epochs'"):
        Manager.from_yaml(RECIPE, "epoch=3")


@pytest.mark.parametrize(
    ("expression", "value"),
    [
        ("7 // 2 + 7 % 4 - -1", 7),
        ("2 ** 3 / 4", 2),
        ("max(abs(-2), min(1, 5)) * int(2.9) + round(0.26, 1) + float(1)", 5.3),
    ],
)
def test_arithmetic(expression, value):
    assert end_of(f"eval({expression})") == pytest.approx(value)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("r.YAML", "\ufeff" + RECIPE.replace("\n", "\r\n")),
        ("r.yml", RECIPE.replace("\n", "\n\n").replace("!EpochRange", "!epochrange")),
        ("r.yaml", RECIPE.replace("start_epoch", "Start_Epoch").replace("\n", "\r")),
        ("r.md", f"<!--\nLicence\n-->\n\n---\n{RECIPE}--- \n# Title\n\n---\n"),
        ("r.md", f"+++\n{RECIPE}+++\n".replace("\n", "\r\n")),
    ],
)
def test_files_as_people_save_them(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())

    assert Manager.from_yaml(tmp_path / name) == Manager.from_yaml(RECIPE)
    assert Manager.from_yaml(str(tmp_path / name)) == Manager.from_yaml(RECIPE)


@pytest.mark.parametrize("text", EVERY)
def test_each_modifier_round_trips(text):
    modifier = recipes.EpochRangeModifier.load_obj(text)
    again = Modifier.load_obj(str(modifier))
    fields = [x.split(":")[0].strip() for x in str(modifier).split("\n")[1:]]

    assert type(modifier).__name__ == text[1:].split()[0] == type(again).__name__
    assert again.model_dump() == modifier.model_dump()
    assert [x for x in fields if x in type(modifier).model_fields] == sorted(
        modifier.model_dump(exclude_none=True)
    )


def test_a_manager_round_trips_and_a_map_keeps_its_order():
    manager = Manager.from_yaml("".join(f"- {text}\n" for text in EVERY))
    again = Manager.from_yaml(str(manager))
    (gm,) = [x for x in again.modifiers if type(x) is recipes.GMPruningModifier]

    assert str(manager).startswith("version: 1.1.0\n\nmodifiers:\n")
    assert again == manager != Manager.from_yaml(RECIPE)
    assert (list(gm.final_sparsity), again.max_epochs) == ([0.9, 0.5], 3)


def test_a_stage_shadows_variables():
    stage = RANGE.format("eval(n)").replace("\n", "\n  ")
    manager = Manager.from_yaml(f"n: 4\na:\n  {stage}\nb:\n  n: 9\n  {stage}")

    assert {k: x[0].end_epoch for k, x in manager.stages.items()} == {"a": 4, "b": 9}
    assert "b:\n  b_modifiers:" in str(manager)
    assert Manager.from_yaml(str(manager)) == manager


def test_composing_closes_the_first_and_shifts_the_second():
    both = Manager.compose_staged(RECIPE, RECIPE)
    kept = Manager.compose_staged(RECIPE, RECIPE, keep_original_epochs=True)

    spans = {k: [(x.start, x.end_epoch) for x in v] for k, v in both.stages.items()}
    assert spans == {
        "stage_0": [(0, 5), (0, 10), (0, 10)],
        "stage_1": [(10, 15), (10, 20), (10, -1)],
    }
    assert both.stages["stage_1"][2].lr_kwargs["milestones"] == [15, 18]
    assert kept.stages["stage_1"] == Manager.from_yaml(RECIPE).modifiers
    with pytest.raises(ValueError, match="Both recipes have a stage 'stage_0'"):
        Manager.compose_staged(both, both)


def laughs(refer, name):
    lines = [f"a0: {name(0)}[x, x]"]
    lines += [
        f"a{i + 1}: {name(i + 1)}[{', '.join([refer(i)] * 9)}]" for i in range(20)
    ]
    return "\n".join(lines) + "\n" + RANGE.format(1)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (RANGE.format("1\n    end_epoc: 2"), r"line 5: .*'end_epoc'. Did you mean"),
        (RANGE.format("soon"), r"line 4: EpochRangeModifier: `end_epoch` cannot be"),
        (RANGE.format("yes"), "line 4: .*must be a number"),
        (RANGE.format(-2), "line 4: .*greater than or equal to -1"),
        (RANGE.format("1,5"), "line 4: .*cannot be '1,5'"),
        (RANGE.format(1).replace(": 0", ": 2"), "line 2: .*is before `start_epoch`"),
        (RANGE.format(1) * 2, "line 5: the key 'modifiers' is repeated"),
        (
            "modifiers:\n- !QuantizationModifier {}",
            "line 2: !QuantizationModifier is not",
        ),
        ("modifiers:\n- !SetLearningRateModifier", "`learning_rate` is required"),
        ("modifiers:\n- start_epoch: 0", "line 2: each modifier needs a tag"),
        (RANGE.format(1).replace("modifiers", "steps"), "line 2: .* is under `steps`"),
        ("a: 1\n", "has no modifiers"),
        (
            "a: eval(b)\nb: eval(a + 1)\n" + RANGE.format(1),
            "line 2: .*cycle: a -> b -> a",
        ),
        ("a: &a [*a]\n", r"line 1: the alias \*a is inside its own anchor"),
        (RANGE.format("*end"), r"line 4: the alias \*end is never defined"),
        (RANGE.format("eval(end)"), "line 4: Unknown variable 'end'"),
        (RANGE.format("eval(9 ** 9 ** 9)"), "line 4: .*too large"),
        (RANGE.format("eval(1 / 0)"), "divides by zero"),
        ("a: x\n" + RANGE.format("eval(a * 999999999)"), "`a` is used as a number"),
        (RANGE.format("eval(__import__('os').getpid())"), "must be made of"),
        (RANGE.format("eval((1).real)"), "must be made of"),
        (RANGE.format("eval(1 if 1 else 2)"), "must be made of"),
        (RANGE.format("eval(1; 2)"), "must be made of"),
        (RANGE.format("!!python/object/apply:os.getpid []"), "line 4: not valid YAML"),
        (laughs(lambda i: f"*a{i}", lambda i: f"&a{i} "), "passes the limit"),
        (laughs(lambda i: f"eval(a{i})", lambda i: ""), "passes the limit"),
        ("a: " + "[" * 99 + "]" * 99, "passes the limit"),
        ("a: 1\n" + "#" * 2**20, "larger than the limit"),
        ("version: 2.0.0\n" + RANGE.format(1), "Upgrade"),
        ("modifiers:\n\t- x", "line 2: not valid YAML"),
        (
            f"!GMPruningModifier {{{GM}, final_sparsity: 1}}",
            "`final_sparsity` cannot be 1",
        ),
        (
            f"!GMPruningModifier {{{GM}, final_sparsity: .9, mask_type: 124}}",
            "0 or 0.5",
        ),
        (f"!GMPruningModifier {{{GM}, final_sparsity: .9, phased: true}}", "`phased`"),
        (f"!GMPruningModifier {{{GM}, final_sparsity: .9, scorer: norm}}", "filter"),
        ("!ConstantPruningModifier {params: ['re:(']}", "no regular expression"),
    ],
    ids=lambda x: x[-24:],
)
def test_a_fault_is_named_with_its_file_and_line(tmp_path, text, message):
    path = tmp_path / "recipe.yaml"
    path.write_text(text)

    with pytest.raises(ValueError, match=message) as caught:
        Manager.from_yaml(path)
    assert str(caught.value).startswith(str(path))


@pytest.mark.parametrize(
    ("name", "message"),
    [("r.md", "no front matter"), ("r.txt", "nor a file that ends")],
)
def test_other_files_are_refused(tmp_path, name, message):
    (tmp_path / name).write_text(RECIPE)

    with pytest.raises(ValueError, match=message):
        Manager.from_yaml(tmp_path / name)


def test_create_config():
    project = recipes.Project({"1": "a.weight", "2": "b.weight", "3": "c.weight"})
    optim = recipes.Optimization(
        0,
        20,
        [recipes.Pruning({"1": 0.8, "2": None, "3": 0.8}, 1, 9, 0, "block4")],
        [
            recipes.LearningRate("set", 0.1),
            recipes.LearningRate("exponential", 0.2, 5, args={"gamma": 0.5}),
        ],
        [recipes.Trainable({"1": False, "2": False})],
    )

    made = Manager.from_yaml(recipes.create_config(project, optim, "keras"))

    gm, length, constant, frozen, falling = made.modifiers
    assert (gm.params, gm.mask_type) == (["a.weight", "c.weight"], "block4")
    assert (gm.init_sparsity, gm.final_sparsity, gm.update_frequency) == (0.05, 0.8, -1)
    assert (length.end_epoch, constant.learning_rate) == (20, 0.1)
    assert (frozen.params, frozen.trainable) == (["a.weight", "b.weight"], False)
    assert falling.learning_rate_at(7) == 0.05
    with pytest.raises(ValueError, match="Unknown framework"):
        recipes.create_config(project, optim, "caffe")
    with pytest.raises(ValueError, match="Unknown prunable node '1'"):
        recipes.create_config(recipes.Project({"2": "b"}), optim)
