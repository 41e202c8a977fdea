"""Finds a task's class by name: a recipe's, `file.py:Class` or `module:Class`."""

import importlib
import importlib.util
import inspect
import os
import sys
from pathlib import Path
from types import ModuleType

from onward.errors import OnwardError, suggestion
from onward.run.importing import importing_a_task
from onward.trainer.config.recipe_index import recipe_names, recipes
from onward.trainer.task import Task


def find_task(name: str) -> type[Task]:
    if ":" not in name and name not in recipe_names():
        recipes.cache_clear()  # a notebook may have installed it since
    if name in recipe_names():
        recipe: type[Task] = recipes()[name].load()
        return recipe
    source, colon, class_name = name.rpartition(":")
    if not colon:
        cure = f"Add the class: {name}:MyTask." if name.endswith(".py") else suggestion(name, recipe_names())
        raise OnwardError(
            f"{name} is not a config, a run folder, a recipe, file.py:Class or module:Class. {cure}"
        )
    with importing_a_task(source):
        module = _load_file(Path(source)) if source.endswith(".py") else _load_module(source)
    tasks: dict[str, type[Task]] = {key: value for key, value in vars(module).items() if _is_task(value)}
    if class_name not in tasks:
        raise OnwardError(f"{source} has no onward.Task called {class_name}. {suggestion(class_name, tasks)}")
    if missing := sorted(tasks[class_name].__abstractmethods__):
        raise OnwardError(f"{name} lacks the method {missing[0]}(). A task needs model(), data() and loss().")
    return tasks[class_name]


def name_of(task: type[Task]) -> str:
    """Return a name that `find_task` resolves from any working directory."""
    for entry in recipes():
        if entry.module in sys.modules and entry.load() is task:
            return entry.name
    module = sys.modules.get(task.__module__)
    file = getattr(module, "__file__", None)
    is_script = file is not None and not getattr(module, "__package__", None)
    return f"{os.path.abspath(file) if file and is_script else task.__module__}:{task.__qualname__}"


def starter_config(recipe: str) -> str:
    """Return the commented config that lies beside a recipe's code."""
    if recipe not in recipe_names():
        raise OnwardError(f"There is no recipe {recipe}. {suggestion(recipe, recipe_names())}")
    path = Path(inspect.getfile(find_task(recipe))).with_name("init.yaml")
    return path.read_text(encoding="utf-8") if path.is_file() else f"task: {{name: {recipe}}}\n"


def _is_task(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, Task) and value is not Task


def _load_file(path: Path) -> ModuleType:
    path = Path(os.path.expanduser(path)).absolute()
    if not path.is_file():
        raise OnwardError(f"There is no file {path}. If it has moved, give task.name=NEW_PATH.py:Class.")
    script = getattr(main := sys.modules["__main__"], "__file__", None)
    if script and Path(os.path.abspath(script)) == path:  # it opens its own run, and must not be run again
        return main
    sys.path.insert(0, str(path.parent))  # so that it can import its neighbours, as when it is run
    name = path.stem if path.stem not in sys.modules else f"_onward_task_{path.stem}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _load_module(name: str) -> ModuleType:
    sys.path.append(os.getcwd())
    try:
        if all(part.isidentifier() for part in name.split(".")):
            return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):  # the user's module is there, and fails by itself
            raise
    raise OnwardError(f"There is no module {name}. Install it, or give its file: path/to/file.py:Class.")
