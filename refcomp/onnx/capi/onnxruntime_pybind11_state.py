"""onnxruntime's names for exceptions, each for the one that refcomp raises in its place."""

from refcomp.support.errors import Error, InvalidProgram, TargetError, Trap

Fail = InvalidArgument = Error
InvalidGraph = InvalidProtobuf = NoSuchFile = NotImplemented = InvalidProgram
EPFail, RuntimeException = TargetError, Trap

__all__ = ["EPFail", "Fail", "InvalidArgument", "InvalidGraph", "InvalidProtobuf", "NoSuchFile", "NotImplemented"]
__all__ += ["RuntimeException"]
