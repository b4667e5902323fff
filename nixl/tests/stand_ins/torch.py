"""NIXL's older wheels import PyTorch only to recognise its tensors, which these tests do not use."""


class Tensor:
    pass


class version:
    cuda = None
