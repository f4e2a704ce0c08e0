"""Reading a video's frames, and writing a video, through PyAV. The `video` extra installs it."""

import importlib.util
from collections.abc import Generator
from contextlib import closing
from fractions import Fraction
from itertools import count, takewhile
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from rcnn_cli.data.images.decode import DecodedImage
from rcnn_cli.data.loading.prefetch import prefetched
from rcnn_cli.messages import InputError, log

VIDEO_SUFFIXES = {
    ".mp4",
    ".m4v",
    ".mov",
    ".mkv",
    ".webm",
    ".avi",
    ".mpg",
    ".mpeg",
    ".ts",
    ".mts",
    ".wmv",
    ".flv",
    ".3gp",
}
# FFmpeg also reads playlists, which name other files and addresses.
_CONTAINERS = {"format_whitelist": "mov,matroska,avi,mpeg,mpegts,asf,flv"}
_TICK = Fraction(1, 90_000)  # of a second
_USUAL_RATE = 25


def is_video(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES


class Frame(NamedTuple):
    number: int  # from 0
    time: float  # seconds from the first frame
    image: DecodedImage  # upright


class Video:
    """A video file. Opening one that cannot be read raises `InputError`."""

    def __init__(self, path: Path) -> None:
        if not importlib.util.find_spec("av"):
            raise InputError(f"{path} is a video, which needs the `video` extra: pip install av")
        import av

        self.path, self.is_damaged = path, False
        try:
            with self._opened() as container:
                stream = container.streams.video[0]
                self.rate: Fraction = stream.average_rate or Fraction(_USUAL_RATE)
                self.stated_length: int | None = stream.frames or None
        except (av.FFmpegError, OSError, IndexError) as error:
            raise InputError(f"Cannot read {path}: it is no video, or is damaged or unfinished.") from error

    def _opened(self) -> Any:
        import av

        return av.open(f"file:{self.path}", container_options=_CONTAINERS)

    def frames(self, every: int = 1) -> Generator[Frame, None, None]:
        """Every so many frames, decoded by a thread that keeps a little ahead. They end where damage begins."""
        with (
            closing(self._decoded(every)) as frames,
            closing(prefetched(lambda _: next(frames, None), count(), 1)) as ahead,
        ):
            yield from filter(None, takewhile(bool, ahead))

    def _decoded(self, every: int) -> Generator[Frame, None, None]:
        import av

        done, start = 0, None
        try:
            with self._opened() as container:
                packets = 0
                for packet in container.demux(video=0):
                    packets += bool(packet.size)
                    for frame in packet.decode():
                        time = float(done / self.rate) if frame.time is None else frame.time
                        start = time if start is None else start
                        if done % every == 0:
                            image = frame.to_image().rotate(90 * round(frame.rotation / 90), expand=True)
                            yield Frame(done, round(time - start, 6), DecodedImage(image, image.size, orientation=1))
                        done += 1
            # An AVI file counts the frames that its camera dropped, so only a clear shortfall is damage.
            self.is_damaged = packets < 0.9 * (self.stated_length or 0)
        except av.FFmpegError:
            self.is_damaged = True
        if self.is_damaged:
            log.warning(f"{self.path} is damaged or cut off. Only its first {done:,} frames can be read.")


class VideoWriter:
    """An H.264 file, whose frames keep their times. It has the size of the first."""

    def __init__(self, path: Path, rate: Fraction) -> None:
        import av

        self.container = av.open(f"file:{path}", "w", format="mp4")
        self.stream = self.container.add_stream("libx264", rate.limit_denominator(1001), options={"preset": "veryfast"})
        self.stream.time_base = self.stream.codec_context.time_base = _TICK
        self.last = -1

    def add(self, image: Image.Image, time: float) -> None:
        import av

        if self.last < 0:
            codec = self.stream.codec_context
            codec.width, codec.height = (side + side % 2 for side in image.size)  # as its colours need
        frame = av.VideoFrame.from_image(image)
        self.last = frame.pts = max(self.last + 1, round(time / _TICK))
        frame.time_base = _TICK
        self.container.mux(self.stream.encode(frame))

    def close(self) -> None:
        if self.last >= 0:
            self.container.mux(self.stream.encode())
        self.container.close()
