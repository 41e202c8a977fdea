"""Adds the simulated devices when torch is imported. Python runs this file at its start."""

import sys
from importlib import import_module
from importlib.machinery import PathFinder, SourceFileLoader
from importlib.util import module_from_spec
from pathlib import Path


class TorchLoader(SourceFileLoader):
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        if name != "torch":
            return None
        spec = PathFinder.find_spec(name)
        spec.loader = cls(name, spec.origin)
        return spec

    def exec_module(self, module):
        if "simulated_gpu" not in sys.modules:  # found by its path, to keep the tests off sys.path
            spec = PathFinder.find_spec("simulated_gpu", [str(Path(__file__).resolve().parents[2])])
            sys.modules[spec.name] = module_from_spec(spec)
            spec.loader.exec_module(sys.modules[spec.name])
        sys.modules["simulated_gpu"].library()  # torch looks for CUDA's hooks only once
        super().exec_module(module)
        import_module("simulated_gpu.operations").register()
        import_module("simulated_gpu.runtime").install()


sys.meta_path.insert(0, TorchLoader)
