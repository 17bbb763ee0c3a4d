"""Finds the modules that own some parameters, which an optimizer is never told."""

import gc
from collections.abc import Collection

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel


def owners_of(parameters: Collection[torch.Tensor]) -> list[nn.Module]:
    """The outermost ones. It looks at every Python object, so it is not for each step."""
    # isinstance() would wake lazy proxies, and a module whose __init__ failed has no children.
    modules = [
        each
        for each in gc.get_objects()
        if issubclass(type(each), nn.Module) and "_modules" in vars(each)
    ]
    inner = {id(child) for module in modules for child in module._modules.values()}
    return [
        module
        for module in modules
        if id(module) not in inner and any(p in parameters for p in nn.Module.parameters(module))
    ]


def is_under_ddp(parameter: torch.Tensor) -> bool:
    modules = (module for owner in owners_of({parameter}) for module in owner.modules())
    return any(isinstance(module, DistributedDataParallel) for module in modules)
