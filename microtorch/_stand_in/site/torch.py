"""What `import torch` finds in a child process, which inherits this folder in PYTHONPATH."""

import sys
from importlib import import_module

import microtorch

del sys.modules["torch"]
microtorch.stand_in()
import_module("torch")  # an import gives whatever it leaves in `sys.modules`
