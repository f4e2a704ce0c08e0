"""What a run leaves behind and shows as it goes: the log, the progress bar, the best weights and the report."""

import statistics
from typing import Any

from rcnn_cli.data.splits.scored_sets import HELD_OUT, data_and_split
from rcnn_cli.evaluation.evaluate import evaluate
from rcnn_cli.files.atomic import write_bytes
from rcnn_cli.inference.runner import InferenceRunner
from rcnn_cli.messages import counted, log, percent
from rcnn_cli.metrics.summary import Scores, main_figures, overall_metrics, primary_metric
from rcnn_cli.model.detector import Detector
from rcnn_cli.progress import Progress
from rcnn_cli.report.html import write_report
from rcnn_cli.report.model_card import MODEL_CARD, model_card
from rcnn_cli.runtime.device import Runtime
from rcnn_cli.training.diagnostics import warn_of_length
from rcnn_cli.training.run_folder import Record, RunFolder, Snapshot, iterations_done
from rcnn_cli.training.setup import Job
from rcnn_cli.weights.checkpoint import describe, on_host, read_tensors, write_tensors
from rcnn_cli.weights.read import BEST, FINAL
from rcnn_cli.weights.resolve_config import classes_of

_STEPS_TO_JUDGE_SPEED = 4


def _suggested_threshold(scores: Scores) -> Record:
    """The best F1's threshold, as an entry for the weights' record. Empty if no detection was right."""
    threshold = scores.figures.get("bbox", {}).get("best_threshold")
    return {} if threshold is None else {"threshold": threshold}


class RunLogger:
    """Writes the run's log, weights and report. It does nothing on ranks other than 0."""

    def __init__(self, job: Job, runtime: Runtime, is_main: bool) -> None:
        self.job, self.config, self.runtime, self.is_main = job, job.config, runtime, is_main
        self.folder = RunFolder(job.folder)
        self.about = describe(job.config, classes_of(job.data.train), job.own.parts.names())
        self.best: Scores | None = None  # if it was scored by this process
        self.headlines: list[float] = []
        self.recent: list[Record] = []
        self.progress = Progress("training", self.config.SOLVER.MAX_ITER, "iteration", job.start.done)
        self.board: Any = None
        if is_main and self.config.TENSORBOARD:
            from torch.utils.tensorboard import SummaryWriter

            self.board = SummaryWriter(str(job.folder / "tensorboard"), purge_step=job.start.done)

    def rewind(self, last: Record) -> bool:
        """Cut the log back to `last`, the snapshot's line. Return True if that iteration was already evaluated."""
        if not self.is_main:
            return False
        lines = [line for line in self.folder.lines() if line["iteration"] <= last.get("iteration", -1)]
        if last and (not lines or lines[-1]["iteration"] < last["iteration"]):
            lines.append(last)
        self.folder.write_log(lines)
        self.headlines = [primary_metric(line["metrics"]) for line in lines if "metrics" in line]
        return bool(lines) and "metrics" in lines[-1]

    def add(self, line: Record) -> None:
        if not self.is_main:
            return
        self.folder.finish_writing(wait=False)
        self.folder.add_line(line)
        self._plot({name: value for name, value in line.items() if name.startswith(("loss", "lr", "gradient"))}, line)
        self.recent = [*self.recent[-19:], line]
        self._show(line)

    def _show(self, line: Record) -> None:
        done = iterations_done(line)
        steps = len(self.recent) - 1
        pace = (line["seconds"] - self.recent[0]["seconds"]) / steps if steps else line["seconds"] / done
        loss = statistics.fmean(each["loss"] for each in self.recent)
        self.progress.advance(status=f"loss {loss:.3f}, {self.config.batch_size / pace:.3g} images/s")
        if done - self.job.start.done == _STEPS_TO_JUDGE_SPEED:
            warn_of_length(pace * (self.config.SOLVER.MAX_ITER - done), self.config, self.runtime)

    def _plot(self, values: Record, line: Record) -> None:
        for name, value in values.items() if self.board else ():
            if isinstance(value, float):
                self.board.add_scalar(name, value, line["iteration"])

    def save(self, snapshot: Snapshot) -> None:
        if self.is_main:
            self.folder.save_snapshot(snapshot, self.about)

    def add_scores(self, line: Record, scores: Scores, model: Detector) -> None:
        figures = overall_metrics(scores.figures)
        threshold = _suggested_threshold(scores)
        stored = self.folder.best_record().get("metrics")
        if stored is None or primary_metric(figures) >= primary_metric(stored):
            self._write_weights(BEST, model, {"iterations": iterations_done(line), "metrics": figures} | threshold)
            self.best = scores
        self.folder.replace_last_line(line | {"metrics": figures} | threshold)
        self.headlines.append(primary_metric(figures))
        flat = {f"{task}/{name}": value for task, some in figures.items() for name, value in some.items()}
        self._plot(flat | {"val_loss": line["val_loss"]}, line)
        shown = [f"{name} {percent(value)}" for name, value in main_figures(figures).items()]
        log.info(f"After {counted(iterations_done(line), 'iteration')}: {', '.join(shown)}.")

    def is_out_of_patience(self) -> bool:
        patience = self.config.SOLVER.PATIENCE
        if not 0 < patience < len(self.headlines):
            return False
        before = max(self.headlines[:-patience])
        since = max(self.headlines[-patience:])
        if before == 0 or since > before:  # a run that has yet to score at all has not stalled
            return False
        log.info(f"Stopping early: the score has not risen in {counted(patience, 'evaluation')}.")
        return True

    def _write_weights(self, name: str, model: Detector, facts: Record) -> None:
        write_tensors(self.job.folder / name, on_host(model.state_dict()), self.about | facts)

    def close(self) -> None:
        self.progress.close()
        if self.board:
            self.board.close()
        self.folder.finish_writing()

    def finish(self, model: Detector, line: Record, scoring: Runtime) -> Record:
        """Write the last weights and the report, and then the result, which is what marks the run as finished."""
        job, done = self.job, iterations_done(line)
        lines = self.folder.lines()
        threshold = {name: value for name, value in lines[-1].items() if name == "threshold"}
        self._write_weights(FINAL, model, {"iterations": done} | threshold)
        best_iterations = self.folder.best_record().get("iterations", 0)
        if self.best is None:  # it is from before the run was resumed
            if not best_iterations:
                best_iterations = done
                self._write_weights(BEST, model, {"iterations": done} | threshold)
            model.load_state_dict(read_tensors(job.folder / BEST)[0])
            self.best = evaluate(InferenceRunner(model, scoring), job.data.val)
        model_name = f"{job.folder.resolve().name}/{BEST}"
        self.best.figures["scored"] = {"model": model_name} | data_and_split(job.data.val, HELD_OUT * job.data.held_out)
        write_report(job.folder, self.best, lines, best_iterations)
        card = model_card(self.config, job.data.train, self.best.figures, best_iterations)
        write_bytes(job.folder / MODEL_CARD, card.encode(errors="replace"))
        result = {
            "weights": str(job.folder / BEST),
            "iterations": done,
            "best_iterations": best_iterations,
            "resumed_from": job.start.done,
            "stopped_early": done < self.config.SOLVER.MAX_ITER,
            "seconds": line["seconds"],
            "images_per_second": done * self.config.batch_size / line["seconds"],
            "device": str(self.runtime.device),
            "precision": self.runtime.precision,
            "levers": list(self.runtime.fast_paths),
            "train_images": len(job.data.train.images),
            "metrics": self.best.figures,
        }
        self.folder.write_about((self.folder.about() or {}) | {"result": result})
        return result
