"""NIXL's older wheels import PyTorch to recognise its tensors, which these tests do not use."""


class Tensor:
    pass
