from rcnn_cli.report import model_card


def test_a_runs_card_has_its_counts_and_no_path(demo_run):
    card = (demo_run / "model_card.md").read_text("utf-8")
    assert all(
        fact in card for fact in ("**Trained on:** 400 images", "**Scored on:** 48 images", "| disc |", "| 49 |")
    )
    assert "/" not in card


def test_names_stay_text_and_only_public_weights_are_named():
    assert model_card._plain("<b>|_a_b_\n") == "&#60;b&#62;&#124;&#95;a_b&#95;&#10;"
    assert model_card._origin("hf://timm/resnet18.a1_in1k").endswith("under the licence apache-2.0")
    assert "secret" not in model_card._origin("https://host/secret/model.pth") + model_card._origin("/home/secret")
