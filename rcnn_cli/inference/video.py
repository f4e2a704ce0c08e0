"""Reading a video's frames, and writing a video, through PyAV. The `video` extra installs it."""

import importlib.util
import math
import re
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from fractions import Fraction
from itertools import count, takewhile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from rcnn_cli.data.images.bit_depth import PixelRange
from rcnn_cli.data.images.decode import DecodedImage, deep_image
from rcnn_cli.data.loading.prefetch import prefetched
from rcnn_cli.messages import InputError, counted, log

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
_SLACK = 0.5  # seconds by which a whole file may fall short of the duration that it states
_MOST_STRETCH = 8  # a pixel that is further from square than this is a faulty tag
# Pixel formats that hold a sensor's levels. YUV of 10 bits is ordinary footage, in finer steps.
_DEEP = re.compile(r"((gray|gbrp)(10|12|14|16|f32)|rgb48)[bl]e")
_BT_601, _LIMITED_RANGE = 6, 1  # FFmpeg's numbers for them


def is_video(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES


class Frame(NamedTuple):
    number: int  # from 0
    time: float  # seconds from the first frame
    image: DecodedImage  # upright, with square pixels


class Video:
    """A video file. Opening one that cannot be read raises `InputError`."""

    def __init__(self, path: Path, pixel_range: PixelRange) -> None:
        if not importlib.util.find_spec("av"):
            raise InputError(f"{path} is a video, which needs the `video` extra: pip install av")
        import av

        self.path, self.pixel_range, self.is_damaged = path, pixel_range, False
        try:
            with self._opened() as container:
                stream = container.streams.video[0]
                self.rate: Fraction = stream.average_rate or Fraction(_USUAL_RATE)
                self.stated_length: int | None = stream.frames or None
                aspect = float(stream.sample_aspect_ratio or 1)
                self.pixel_aspect = aspect if 1 / _MOST_STRETCH <= aspect <= _MOST_STRETCH else 1
        except (av.FFmpegError, OSError, IndexError) as error:
            raise InputError(f"Cannot read {path}: it is no video, or is damaged or unfinished.") from error

    def _opened(self) -> Any:
        import av

        return av.open(f"file:{self.path}", container_options=_CONTAINERS)

    def frames(self, every: int = 1) -> Generator[Frame, None, None]:
        """Every so many frames, decoded by a thread that keeps a little ahead. Unreadable ones are passed over."""
        with (
            closing(self._decoded(every)) as frames,
            closing(prefetched(lambda _: next(frames, None), count(), 1)) as ahead,
        ):
            yield from filter(None, takewhile(bool, ahead))

    def _decoded(self, every: int) -> Generator[Frame, None, None]:
        import av

        done = 0
        try:
            with self._opened() as container:
                for time, frame in _timed(self._readable(container), float(1 / self.rate), container.format.name):
                    if done % every == 0:
                        yield Frame(done, round(time, 6), _as_shown(frame, self.pixel_aspect, self.pixel_range))
                    done += 1
        except av.FFmpegError:
            self.is_damaged = True
        if self.is_damaged:
            log.warning(f"{self.path} is damaged or cut off. {counted(done, 'frame')} of it can be read.")

    def _readable(self, container: Any) -> Iterator[Any]:
        """Yield the frames that can be decoded, and note any sign of damage."""
        import av

        stream, format, end = container.streams.video[0], container.format.name, 0.0
        for packet in container.demux():  # of every stream, since the sound may outlast the pictures
            if (stamp := packet.dts if packet.pts is None else packet.pts) is not None:
                end = max(end, (stamp + (packet.duration or 0)) * float(packet.time_base))
            if packet.stream_index == stream.index:
                try:
                    frames = packet.decode()
                except av.FFmpegError:
                    frames, self.is_damaged = [], True
                is_broken = packet.is_corrupt and format != "mpegts"  # where it also marks the join of two whole files
                self.is_damaged |= is_broken or any(frame.is_corrupt for frame in frames)
                yield from frames
        end += 1 / self.rate + _SLACK
        if format == "avi":  # FFmpeg shortens its duration to what is left of the file, but not its count of frames
            self.is_damaged |= end < stream.frames * float(stream.time_base)
        elif container.duration_estimation_method == "stream":  # the file states it
            self.is_damaged |= end < (container.duration or 0) / av.time_base


def _timed(frames: Iterable[Any], step: float, format: str) -> Iterator[tuple[float, Any]]:
    """Give each frame its seconds from the first. One whose stamp does not advance comes `step` after the last."""
    time, origin, last = -step, 0.0, math.inf
    for frame in frames:
        # AVI stores no times of presentation, and FFmpeg's guesses at them are out of order around B-frames.
        ticks = frame.dts if format == "avi" else frame.best_effort_timestamp
        if ticks is None:
            time += step
        else:
            stamp = ticks * float(frame.time_base)
            if stamp < last:  # the clock starts, or starts again where two recordings were joined
                origin = stamp - (time + step)
            time, last = stamp - origin if stamp - origin > time + _TICK else time + step, stamp
        yield time, frame


def _as_shown(frame: Any, pixel_aspect: float, pixel_range: PixelRange) -> DecodedImage:
    """Return a frame as a player shows it, with square pixels and upright."""
    width = max(1, round(frame.width * pixel_aspect))
    # With no range to apply, FFmpeg scales 10 or 12 bits better than a reading as 16 would.
    if _DEEP.fullmatch(frame.format.name) and (pixel_range or frame.format.components[0].bits == 16):
        channels = np.atleast_3d(frame.to_ndarray(width=width)).transpose(2, 0, 1)
        return deep_image(np.dstack([_upright(Image.fromarray(each), frame) for each in channels]), pixel_range)
    image = _upright(frame.to_image(width=width), frame)
    return DecodedImage(image, image.size, orientation=1)


def _upright(image: Image.Image, frame: Any) -> Image.Image:
    """Apply the frame's display matrix. Its `rotation` leaves out the mirroring that a negative determinant shows."""
    if matrix := frame.side_data.get("DISPLAYMATRIX"):
        a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
        image = image.transpose(Image.Transpose.FLIP_TOP_BOTTOM) if a * d < b * c else image
    return image.rotate(90 * round(frame.rotation / 90), expand=True)


class VideoWriter:
    """An H.264 file, whose frames keep their times. It has the size of the first."""

    def __init__(self, path: Path, rate: Fraction) -> None:
        import av

        self.container = av.open(f"file:{path}", "w", format="mp4")
        self.stream = self.container.add_stream("libx264", rate.limit_denominator(1001), options={"preset": "veryfast"})
        self.stream.time_base = self.stream.codec_context.time_base = _TICK
        # PyAV converts RGB by BT.601, and with no tag a player would take a large picture for BT.709.
        self.stream.codec_context.colorspace, self.stream.codec_context.color_range = _BT_601, _LIMITED_RANGE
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
