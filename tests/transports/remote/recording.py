"""Records what a server in this process is sent."""

from gpuio.server._client import ClientSession


def record_frames(monkeypatch, kind):
    """Return a list that collects each frame of this kind that a server in this process gets."""
    frames, handler = [], ClientSession.HANDLERS[kind]

    def note(client, frame):
        frames.append(frame)
        return handler(client, frame)

    monkeypatch.setitem(ClientSession.HANDLERS, kind, note)
    return frames
