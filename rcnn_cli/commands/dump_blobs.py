"""`rcnn dump-blobs`."""

from typing import Annotated

from typer import Option

from rcnn_cli.commands import options as o
from rcnn_cli.commands.output import print_json, print_table, say
from rcnn_cli.files.outputs import results_folder
from rcnn_cli.messages import InputError, log


def dump_blobs(
    overrides: o.Overrides = None,
    cfg: Annotated[str | None, o.CFG] = None,
    data: o.Data = None,
    val: o.Val = None,
    images: o.Images = None,
    exif: o.Exif = None,
    image: Annotated[
        list[str] | None, Option("--image", metavar="ID_OR_NAME", help="An image to take, unflipped. May be repeated.")
    ] = None,
    iteration: Annotated[
        int | None, Option(min=0, metavar="N", help="Take this step's own minibatch, counting from 0.")
    ] = None,
    weights: Annotated[
        str | None, Option(metavar="MODEL", help="Add this model's proposals and the heads' targets.")
    ] = None,
    output: o.Output = None,
    as_json: o.Json = False,
) -> None:
    """Write a training minibatch under Detectron's blob names, with pictures.

    The config is that of --weights if there are any, and otherwise finetune.

    \b
    Examples:
      rcnn dump-blobs --data my_data --image 17 --image cat.jpg
      rcnn dump-blobs --weights runs/mine --iteration 120
    """
    import numpy as np

    from rcnn_cli.data.sources.locate import data_settings
    from rcnn_cli.data.splits.of_run import own_code_of_run, split_of_run
    from rcnn_cli.debug.minibatch import Minibatch
    from rcnn_cli.debug.minibatch_choice import pick
    from rcnn_cli.files.atomic import atomic_write
    from rcnn_cli.report.drawing import save_image

    if image and iteration is not None:
        raise InputError("Give --image or --iteration, not both.")
    reading = exif or ("auto" if data and weights else None)  # a run's own holds for no other data
    request = o.request_of(
        cfg or (None if weights else "finetune"), overrides, data_settings(data, val, images, reading)
    )
    with results_folder(output, request.build().OUTPUT_DIR, "blobs", ["blobs.npz", "image_[0-9]*.png"]) as folder:
        config, model = request.build(), None
        if weights:
            from rcnn_cli.weights.load_detector import loaded_model, model_weights

            model = loaded_model(model_weights(weights, request), request)
            config = model.config
        if augment := own_code_of_run(weights or cfg).get("augment"):
            log.warning(f"This run's images also went through `{augment}`, from Python. They are shown without it.")
        split = None if image else split_of_run(weights, data or ()) or split_of_run(cfg, data or ())
        dataset, spec, config = pick(config, request, image or [], iteration, split, is_trained=bool(weights))
        minibatch = Minibatch(dataset, spec, config, on_field=iteration is None, model=model)
        with atomic_write(folder / "blobs.npz") as partial, partial.open("wb") as file:
            np.savez_compressed(file, allow_pickle=False, **minibatch.blobs)
        pictures = [str(save_image(folder / f"{name}.png", picture)) for name, picture in minibatch.pictures()]
    blobs = {name: {"shape": list(blob.shape), "dtype": str(blob.dtype)} for name, blob in minibatch.blobs.items()}
    members = [{"file_name": dataset.images.names[sample.image], "flipped": sample.flipped} for sample in spec.samples]
    if as_json:
        print_json({"file": str(folder / "blobs.npz"), "blobs": blobs, "images": members, "pictures": pictures})
        return
    ranges = [
        f"{blob.min():.4g} to {blob.max():.4g}" if blob.size and blob.dtype.kind != "U" else ""
        for blob in minibatch.blobs.values()
    ]
    print_table(
        ["blob", "shape", "type", "values"],
        [[name, *about.values(), span] for (name, about), span in zip(blobs.items(), ranges)],
        left=4,
    )
    for place, member in enumerate(members):
        say(f"image_{place}: {member['file_name']}{', flipped' * bool(member['flipped'])}")
    say(f"blobs.npz and the pictures: {folder}")
