"""A transport whose slices end only when a test ends them. Its URIs are manual://TARGET/NAME."""

import ctypes
import threading

from gpuio.transports import Capability, File, Route, Stat, Target, Transport

FILL = 0x5A


class Device:
    def __init__(self):
        self.window_bytes = 1  # one slice at a time in each lane
        self.stops_at_once = False
        self.in_flight, self.stopped, self.started = [], [], []
        self.open_files = 0
        self.arrived = threading.Semaphore(0)

    def finish(self, index=0, error=None, moved=None):
        """End a slice, from any thread. It writes the buffer at the last possible moment."""
        slice_ = self.in_flight.pop(index)
        moved = slice_.end - slice_.start if moved is None else moved
        if moved and not slice_.transfer.write:
            for _, address, nbytes in slice_.transfer.pieces(slice_.start, slice_.start + moved):
                ctypes.memset(address, FILL, nbytes)
        host = slice_.state
        host.post(lambda: host.finished(slice_, moved, False, error))


class ManualFile(File):
    def __init__(self, host, device, source):
        self.host, self.device, self.name = host, device, source.path.lstrip("/")
        self.target = Target(source.host or "disk", device.window_bytes, device.window_bytes)
        device.open_files += 1

    def prepare(self, transfer):
        return Route("manual", "manual", "by-hand")

    def start(self, slice_):
        slice_.state = self.host
        self.device.in_flight.append(slice_)
        self.device.started.append(self.name)
        self.device.arrived.release()

    def stop(self, slice_):
        self.device.stopped.append(self.name)
        if self.device.stops_at_once and slice_ in self.device.in_flight:
            self.device.finish(self.device.in_flight.index(slice_), moved=0)

    def stat(self):
        return Stat(1 << 40, 0, False)

    def close(self):
        self.device.open_files -= 1


class ManualTransport(Transport):
    capabilities = frozenset(Capability) - {Capability.MAP}
    device: Device

    def locate(self, source):
        return source.host or "disk"

    def open(self, target, source, mode, size):
        return ManualFile(self.host, self.device, source)

    def stat(self, target, source):
        return Stat(1 << 40, 0, False)
