"""The rules of docs/architecture.md that static analysis can check."""

import ast
import re
from graphlib import TopologicalSorter
from pathlib import Path

from stages.config import KIND_SCHEMAS

ROOT = Path(__file__).parents[1]
SOURCES = {
    str(path.relative_to(ROOT)): ast.parse(path.read_text())
    for package in ("pipeline", "stages")
    for path in (ROOT / package).rglob("*.py")
}
# Each package imports only those before it. The entry points, and the modules that only they use, come last.
PACKAGE_ORDER = [
    "config", "core", "model_config", "data", "tasks", "gate", "models", "distributed", "training", "evaluation",
    "objectives", "export", "inference", "annotation", "report", "commands", "steps",
]  # fmt: skip
KIND_AWARE_FILES = {
    "stages/core/specs/data.py": "raises the version of one kind's shards, so that no other job trains again",
    "stages/commands/task_inference.py": "guesses the kind from a file's columns",
    "stages/commands/search_inference.py": "guesses the kind from a directory's files or a table's columns",
    "stages/commands/predict_input.py": "reads images for the kinds that have them",
    "pipeline/planning/training_steps.py": "omits `classification` from a teacher's key, which predates other kinds",
}


def iterate_runtime_nodes(tree):
    """Yield every node except those under `if TYPE_CHECKING`, which never run."""
    yield tree
    is_type_checking_block = isinstance(tree, ast.If) and ast.unparse(tree.test) == "TYPE_CHECKING"
    if not is_type_checking_block:
        for child in ast.iter_child_nodes(tree):
            yield from iterate_runtime_nodes(child)


def iterate_imports(tree):
    """`from a import b` gives `a.b`."""
    for node in iterate_runtime_nodes(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "Imports must be absolute."
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def collect_imports(path_prefix):
    names = set()
    for file, tree in SOURCES.items():
        if file.startswith(path_prefix):
            names.update(iterate_imports(tree))
    return names


def get_top_level_packages(names):
    return {name.split(".")[0] for name in names}


def get_stages_packages(names):
    return {name.split(".")[1] for name in names if name.startswith("stages.")}


def collect_strings(tree):
    return {node.value for node in ast.walk(tree) if isinstance(node, ast.Constant) and isinstance(node.value, str)}


def test_pipeline_imports_no_torch_and_stages_import_no_luigi():
    pipeline_imports = collect_imports("pipeline/")
    assert get_stages_packages(pipeline_imports) == {"config", "core", "model_config", "gate", "training", "commands"}
    assert {name.split(".")[2] for name in pipeline_imports if name.startswith("stages.training")} == {"recipes"}
    command_importers = [path for path in SOURCES if "commands" in get_stages_packages(collect_imports(path))]
    assert [path for path in command_importers if not path.startswith("stages/commands/")] == ["pipeline/cli.py"]
    gate_imports = [name for name in pipeline_imports if "stages.gate" in name]
    assert all(name.startswith("stages.gate.rules.") for name in gate_imports)

    torch_free_prefixes = (
        "pipeline/",
        "stages/config/",
        "stages/core/",
        "stages/model_config",
        "stages/gate/rules.py",
        "stages/gate/records.py",
        "stages/training/recipes.py",
    )
    assert not get_top_level_packages(collect_imports(torch_free_prefixes)) & {"torch", "transformers", "numpy"}
    assert not get_top_level_packages(collect_imports("stages/")) & {"luigi", "pipeline"}


def test_imports_within_stages_follow_the_package_order():
    packages = {Path(file).parts[1].removesuffix(".py") for file in SOURCES if file.startswith("stages/")}
    dependencies = {}
    for package in packages:
        imports = collect_imports((f"stages/{package}/", f"stages/{package}.py"))
        dependencies[package] = get_stages_packages(imports) - {package}
    assert {path.parent.name for path in ROOT.glob("stages/*/__init__.py")} <= set(PACKAGE_ORDER)

    violations = []
    for index, package in enumerate(PACKAGE_ORDER):
        allowed_packages = set(PACKAGE_ORDER[:index])
        for dependency in dependencies[package] - allowed_packages:
            violations.append((package, dependency))
    assert violations == []
    TopologicalSorter(dependencies).prepare()  # Raises if the entry points form a cycle.


def find_kind_classes():
    """Return the names of the direct and indirect subclasses of `Kind`."""
    class_nodes = []
    for tree in SOURCES.values():
        class_nodes.extend(node for node in iterate_runtime_nodes(tree) if isinstance(node, ast.ClassDef))
    names = {"Kind"}
    while True:
        subclass_names = {node.name for node in class_nodes if names & set(map(ast.unparse, node.bases))}
        if subclass_names <= names:
            return names - {"Kind"}
        names |= subclass_names


def references_a_kind(tree, kind_classes):
    """Whether `tree` imports a kind's class, or has a kind's name and `kind` in one comparison, subscript or match."""
    for name in iterate_imports(tree):
        if name.startswith("stages.tasks.") and name.split(".")[-1] in kind_classes:
            return True
    for node in iterate_runtime_nodes(tree):
        if isinstance(node, ast.Compare | ast.Subscript | ast.Match):
            kind_names = collect_strings(node) & KIND_SCHEMAS.keys()
            if kind_names and "kind" in ast.unparse(node).lower():
                return True
    return False


def test_only_tasks_and_config_reference_a_particular_kind():
    kind_classes = find_kind_classes()
    for sample in (
        "from stages.tasks.mixture import Mixture",
        "task.kind in ('mlm', 'vqa')",
        "KIND_SCHEMAS['tagging']",
    ):
        assert references_a_kind(ast.parse(sample), kind_classes)
    kind_aware_files = {file for file, tree in SOURCES.items() if references_a_kind(tree, kind_classes)}
    other_package_files = {
        file for file in kind_aware_files if not file.startswith(("stages/tasks/", "stages/config/"))
    }
    assert other_package_files <= set(KIND_AWARE_FILES)


def test_there_is_one_training_loop():
    def find_files_matching(pattern):
        return {file for file, tree in SOURCES.items() if re.search(pattern, ast.unparse(tree))}

    files_stepping_an_optimizer = find_files_matching(r"(?i)optim\w*\.step\(")
    files_creating_an_optimizer = find_files_matching(r"(?<![\w.])(?<!class )FlatGradientOptimizer\(")
    assert files_creating_an_optimizer == {"stages/training/executors/eager.py"}
    assert files_stepping_an_optimizer == {*files_creating_an_optimizer, "stages/training/executors/graphed.py"}
    assert find_files_matching(r"torch\.optim\b|from torch import .*\boptim\b") == {
        "stages/training/optimizer.py",
        "stages/training/soap.py",
    }
