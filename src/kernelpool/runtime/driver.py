"""What a plan needs from CUDA, HIP or the emulator."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import ClassVar

from kernelpool.errors import DriverError
from kernelpool.manifest import Launch, TensorMap

Launcher = Callable[[int], None]  # takes the stream


class Driver:
    """One device's driver. Streams and addresses are plain integers."""

    # An emulated device works on CPU tensors, is told of every buffer, and is never timed.
    is_emulated: ClassVar[bool] = False

    def launcher(self, image: bytes, launch: Launch, grid: Sequence[int], arguments: bytearray) -> Launcher:
        """Load the binary. Each call of the result launches it with what `arguments` holds at that moment."""
        raise NotImplementedError

    def current_stream(self) -> int:
        raise NotImplementedError

    def outside_capture(self) -> AbstractContextManager[None]:
        """Calls in here take effect now, on this device, even while a graph is being captured."""
        raise NotImplementedError

    def zero(self, address: int, size: int, stream: int) -> None:
        raise NotImplementedError

    def kept_zero(self, size: int, stream: int) -> int:
        """The address of zeroed memory that no launch outside this stream, or this capture of it, uses."""
        raise NotImplementedError

    def tensor_map_encoder(
        self, tensor_map: TensorMap, shape: Sequence[int], strides: Sequence[int], im2col: Sequence[int] = ()
    ) -> Callable[[int], bytes]:
        """A function from a tensor's address to its descriptor."""
        raise DriverError("this device has no tensor maps")

    def watch(self, buffers: Sequence[tuple[str, int, int]]) -> None:
        """Emulated devices only: the (name, address, bytes) of all that the coming launches may touch."""
