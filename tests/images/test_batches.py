"""Batches with images, against the processor's own tensors."""

import base64
import io
import pickle
import re

import numpy as np
import pytest

import tokmap
from tests.images.support import (
    FAMILIES,
    Image,
    assert_same_inputs,
    mixed_chats,
    noise,
    placeholder,
    tiny,
    tiny_vision_models,
    torch,
    user,
)
from tests.support import source
from tokmap.images.processor import build_without_video

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def own_inputs(processor, chats, side="right"):
    return processor.apply_chat_template(
        chats,
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
        processor_kwargs={"padding": True, "padding_side": side},
    )


def encode(family, chats=None, **options):
    return tiny(family)[0].encode_chat(
        chats or mixed_chats(family), add_generation_prompt=True, **options
    )


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_tensor_is_the_processors_own(family, side):
    processor, chats = tiny(family)[1], mixed_chats(family)
    batch, expected = (
        encode(family, padding=True, padding_side=side),
        own_inputs(processor, chats, side),
    )
    assert_same_inputs(batch.model_inputs("pt"), expected)
    rebuilt = [
        pickle.loads(pickle.dumps(batch)),
        tokmap.Batch.concat([batch[row : row + 1].unpad() for row in range(len(batch))]).pad(
            side=side
        ),
        batch.with_words("whitespace").truncate(10_000),
    ]
    for each in rebuilt:
        assert_same_inputs(each.model_inputs("pt"), expected)
        np.testing.assert_array_equal(each.groups("patch").boxes, batch.groups("patch").boxes)
    for rows in [-1], [-1, 0, 0]:
        found = pickle.loads(pickle.dumps(batch[rows])).pad(side=side).model_inputs("pt")
        assert_same_inputs(found, own_inputs(processor, [chats[row] for row in rows], side))


@pytest.mark.parametrize("family", FAMILIES)
def test_an_extended_batch_gives_the_logits_that_generate_saw(family):
    tok, _, model = tiny(family)
    prompt = encode(family, padding=True, padding_side="left")
    special = list(tok.special_tokens.values())
    out = model.generate(
        **prompt.model_inputs("pt"),
        max_new_tokens=4,
        do_sample=False,
        suppress_tokens=special,
        output_logits=True,
        return_dict_in_generate=True,
    )
    whole = tok.extend(prompt, out.sequences)
    with torch.no_grad():
        logits = model(**whole.model_inputs("pt", position_ids=True)).logits
    torch.testing.assert_close(logits[:, -5:-1], torch.stack(out.logits, 1), atol=2e-4, rtol=0)
    np.testing.assert_array_equal(whole.groups("patch").boxes, prompt.groups("patch").boxes)
    assert whole.groups("token", within="assistant").counts.tolist() == [4] * len(whole)


@pytest.mark.parametrize("trim_spans", [True, False])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_text_keeps_its_words_and_the_processors_tokens_are_in_none(family, trim_spans):
    tok, chats = tiny(family)[0], mixed_chats(family)
    batch = encode(family, trim_spans=trim_spans)
    for message in (message for chat in chats for message in chat):
        message["content"] = [part | {"image": None} for part in message["content"]]
    plain = encode(family, chats)
    assert (batch.has_images, plain.has_images, batch.texts) == (True, False, plain.texts)
    assert batch.words(0) == plain.words(0)
    assert batch.groups("sentence", within="user").labels(0) == [
        "Cafés:",
        "Is this é it?",
        "Or that.",
    ]
    pictures = batch.groups("image").token_mask
    for by in "word", "sentence":
        assert not (batch.groups(by).token_mask & pictures).any()
    assert (
        batch.groups("image", within="user").counts.tolist()
        == batch.groups("image").counts.tolist()
    )
    row, text = batch[0], batch.texts[0]
    for id_, (start, stop), in_bytes in zip(row.ids, row.char_spans, row.byte_spans, strict=True):
        if (written := tok.decode_token(id_).strip()).isalpha() and written.isascii():
            assert (
                text[start:stop].strip()
                == written
                == text.encode()[slice(*in_bytes)].decode().strip()
            )


def test_words_that_a_processor_writes_are_no_words_of_the_row():
    tok, processor, _ = tiny("gemma3")
    options = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 20}
    text, images = "See <start_of_image> now", [[noise(150, 50)]]
    batch = tok.encode_batch([text], images=images, image_options=options)
    expected = processor(text=[text], images=images, return_tensors="pt", **options)
    assert_same_inputs(batch.model_inputs("pt"), expected)
    assert "some crops" in tok.decode(batch.ids)
    assert batch.words(0) == ["See", "now"]
    assert [word.strip() for word in batch.with_words("tokenizer").words(0)] == ["See", "now"]


@pytest.mark.parametrize("family", ["idefics3", "llava", "paligemma"])
def test_a_start_token_is_added_once(family):
    tok = tiny(family)[0]
    batch = tok.encode_batch(["<image>Hi"], images=[[noise(30, 30)]], add_bos=True)
    assert batch.ids.tolist().count(tok.bos_id) == 1


def test_every_form_of_an_image_gives_the_same(tmp_path):
    image, path = noise(50, 30), tmp_path / "a.png"
    image.save(path)
    text, array = base64.b64encode(path.read_bytes()).decode(), np.array(image)
    forms = [array, torch.from_numpy(array).permute(2, 0, 1), path, path.read_bytes()]
    parts = [
        *({"type": "image", "image": form} for form in forms),
        {"type": "image", "path": str(path)},
        {"type": "image", "url": str(path)},
        {"type": "image", "base64": text},
        {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{text}"}},
    ]
    expected = encode("llava", [user(image)]).model_inputs("pt")
    for part in parts:
        chat = [{"role": "user", "content": [part]}]
        assert_same_inputs(encode("llava", [chat]).model_inputs("pt"), expected)
    assert_same_inputs(encode("llava", [user(None)], images=[[image]]).model_inputs("pt"), expected)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_file_keeps_its_transparency_as_an_open_image_does(family, tmp_path):
    ink = Image.new("RGBA", (60, 60))
    ink.paste("black", (10, 10, 30, 30))
    ink.save(tmp_path / "a.png")
    opened, read = (encode(family, [user(each)]) for each in (ink, tmp_path / "a.png"))
    assert_same_inputs(read.model_inputs("pt"), opened.model_inputs("pt"))


@pytest.mark.parametrize(
    "fields",
    [
        {"content": [{"image": "a.png"}]},
        {"content": [{"type": "input_image", "image_url": "a.png"}]},
        {"content": "What?", "images": ["a.png"]},
    ],
)
def test_an_image_that_a_template_would_drop_is_refused(fields):
    with pytest.raises(tokmap.TokmapError, match=r'message 0 of row 0 .* put \{"type": "image"'):
        tiny("smolvlm")[0].encode_chat([{"role": "user", **fields}])


def png_bytes():
    noise(40, 40).save(file := io.BytesIO(), "png")
    return file.getvalue()


@pytest.mark.parametrize(
    ("image", "cause"),
    [
        (b"", "broken, empty or no image"),
        (png_bytes()[:200], "broken"),
        (Image.open(io.BytesIO(png_bytes()[:200])), "broken"),
        (Image.new("RGB", (0, 5)), "empty"),
        (np.zeros((0, 5, 3), np.uint8), "empty"),
        (Image.new("1", (10_000, 10_000)), "scale it down"),
        (Image.new("1", (5_000, 1)), "too thin"),
        (np.zeros((9, 9, 3)), "uint8"),
        (Image.new("I;16", (9, 9)), "more than 8 bits"),
        (np.zeros((2, 9, 9, 3), np.uint8), "Video"),
        ("no-such-file.png", "names no file"),
        ("https://example.invalid/a.png", re.escape("load_image('https://example.invalid/a.png')")),
        (None, "NoneType"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_image_is_named_with_its_row(image, cause):
    good = noise(20, 20)
    with pytest.raises(tokmap.TokmapError, match=f"image 1 of row 1 .*{cause}"):
        tiny("llava")[0].encode_batch(["a", "<image><image>"], images=[[], [good, image]])


def test_other_mistakes_name_their_row():
    tok, image = tiny("llava")[0], noise(20, 20)
    for images, cause in [
        ([[image], []], "row 1 has 0 images, but its text has the placeholder '<image>' 1 times"),
        ([[image], [image, image]], "row 1 has 2 images"),
        ([[image], image], "row 1 of images is of type Image"),
        ([[image]], "each of the 2 rows"),
    ]:
        with pytest.raises(tokmap.TokmapError, match=cause):
            tok.encode_batch(["<image>", "<image>"], images=images)
    video = [{"role": "user", "content": [{"type": "video", "video": "a.mp4"}]}]
    with pytest.raises(tokmap.TokmapError, match="row 1 has a video"):
        tok.encode_chat([user("a"), video])
    with pytest.raises(tokmap.TokmapError, match="'do_tile'"):
        tok.encode_chat(user(image), image_options={"do_tile": False})
    with pytest.raises(tokmap.TokmapError, match="takes no images"):
        tokmap.load("chess:uci").encode_batch(["e2e4"], images=[[image]])
    tok = tiny("paligemma")[0]
    both = tok.encode_batch(["<image>a"], images=[[image]]), tok.encode_batch(["b"])
    with pytest.raises(tokmap.TokmapError, match="row 1 has no image"):
        tokmap.Batch.concat(both).pad().model_inputs()


def test_pixels_are_never_lost(tmp_path):
    tok = tiny("idefics3")[0]
    batch = tok.encode_batch(["No image", "Ab<image>cdefgh"], images=[[], [noise(30, 30)]])
    length = len(batch[1])
    for cut in batch.truncate(length - 6), batch.truncate(length - 2, side="left"):
        np.testing.assert_array_equal(cut.groups("patch").boxes, batch.groups("patch").boxes)
    for cut in (
        lambda: batch.truncate(length - 7),
        lambda: batch.truncate(2),
        lambda: batch.truncate(length - 3, side="left"),
        lambda: batch.windows(5),
    ):
        with pytest.raises(tokmap.TokmapError, match="row 1 cannot be cut"):
            cut()
    path = tmp_path / "batch.arrow"
    for store in batch.to_arrow, lambda: batch.save(path), lambda: batch.save(path, compact=True):
        with pytest.raises(tokmap.TokmapError, match="row 1 has an image"):
            store()
    assert not list(tmp_path.iterdir())
    assert not batch[:1].has_images
    assert batch[:1].to_arrow().num_rows == 1


@pytest.mark.parametrize("family", ["llava", "qwen3_vl"])
def test_a_tokenizer_keeps_its_processor_as_it_was(family, tmp_path):
    processor, chat = tiny_vision_models.build_processor(family), user(noise(90, 40), "Hi")
    tok, expected = tokmap.load(processor), own_inputs(processor, [chat])
    for part in processor.tokenizer, processor.image_processor, tiny(family)[2].config:
        part.save_pretrained(tmp_path)
    (tmp_path / "chat_template.jinja").write_text(processor.chat_template)
    (tmp_path / "processor_config.json").write_text(
        '{"patch_size": 8, "vision_feature_select_strategy": "default", '
        '"num_additional_image_tokens": 1}'
    )
    processor.image_processor.do_normalize = False
    for each in tok, tokmap.load(tmp_path):
        batch = pickle.loads(pickle.dumps(each)).encode_chat(chat, add_generation_prompt=True)
        assert_same_inputs(batch.model_inputs("pt"), expected)


@pytest.mark.slow
def test_smolvlm_by_name():
    from transformers import AutoProcessor

    tok, chat = tokmap.load(SMOLVLM), user("Look:\n", noise(200, 50), "\nWhat is it?")
    assert "live" not in vars(tok._processor)
    batch = tok.encode_chat(chat, add_generation_prompt=True)
    assert_same_inputs(
        batch.model_inputs("pt"), own_inputs(AutoProcessor.from_pretrained(SMOLVLM), [chat])
    )
    assert batch.groups("patch").counts.tolist() == [5 * 64]
    assert batch.groups(within="user").labels(0) == ["Look", ":", "What", "is", "it", "?"]


def other_processor():
    """Idefics2's, which does not even say where it puts an image."""
    import transformers

    tokenizer = tiny_vision_models.build_tokenizer("idefics3")
    tokenizer.image_boundary_token = "<fake_token_around_image>"
    size = {"shortest_edge": 16, "longest_edge": 32}
    images = transformers.Idefics2ImageProcessorPil(size=size)
    return transformers.Idefics2Processor(images, tokenizer, image_seq_len=4)


def test_another_family_has_images_but_no_patches():
    processor, text, images = (
        other_processor(),
        "a<image> b<image>c",
        [[noise(30, 20), noise(9, 40)]],
    )
    batch = tokmap.load(processor).encode_batch([text], images=images)
    assert_same_inputs(
        batch.model_inputs("pt"), processor(text=[text], images=images, return_tensors="pt")
    )
    assert batch.groups("image").matrix("sum").sum(-1).tolist() == [[4, 4]]
    for call in lambda: batch.groups("patch"), lambda: batch.regions([[[0, 0, 5, 5]]]):
        with pytest.raises(tokmap.TokmapError, match="Idefics2Processor"):
            call()


@pytest.mark.parametrize("family", FAMILIES)
def test_an_image_group_has_the_tokens_that_the_model_replaces(family):
    batch = encode(family, padding=True)
    images = batch.groups("image")
    expected = batch.matrix("ids") == tiny(family)[2].config.image_token_id
    np.testing.assert_array_equal(images.token_mask, expected)
    assert images.boxes[0].tolist() == [[0, 0, 150, 60], [0, 0, 41, 97]]
    assert (images.labels(0), images.images[-1].tolist()) == (["image 0", "image 1"], [0, -1])
    assert placeholder(family) in batch.texts[0]


@pytest.mark.parametrize("name", ["mistral", "phi3", "qwen"])
def test_real_vocabularies_keep_their_spaces_around_an_image(name):
    import transformers

    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_file=source(name),
        extra_special_tokens={"image_token": "<image>"},
        model_input_names=["input_ids", "attention_mask"],
    )
    processor = transformers.LlavaProcessor(tiny("llava")[1].image_processor, tokenizer, 8)
    for text in "USER: <image>\nNaïve 猫?", "<image>Naïve 猫?", "Naïve  <image> 猫? ":
        images = [[noise(20, 30)]]
        batch = tokmap.load(processor).encode_batch([text], images=images)
        expected = processor(text=[text], images=images, return_tensors="pt")
        assert_same_inputs(batch.model_inputs("pt"), expected)
        assert batch.groups().labels(0)[-3:] == ["Naïve", "猫", "?"]
        assert batch.groups().mask.all()
        assert batch.groups("patch").counts.tolist() == [64]


def test_another_familys_rows_are_padded_as_by_its_processor():
    import transformers

    tokenizer = tiny_vision_models.build_tokenizer("llava")
    images = transformers.LlavaOnevisionImageProcessorPil(
        size=tiny_vision_models.SQUARE, image_grid_pinpoints=tiny_vision_models.PINPOINTS
    )
    processor = build_without_video(
        transformers.LlavaOnevisionProcessor,
        lambda kind, **video: kind(images, tokenizer, num_image_tokens=16, **video),
    )
    given = {"images": [[noise(200, 190)], [noise(8, 40), noise(16, 16)]], "padding": True}
    texts = ["<image>a", "b<image><image>"]
    batch = tokmap.load(processor).encode_batch(texts, **given)
    assert_same_inputs(
        batch.model_inputs("pt"), processor(text=texts, return_tensors="pt", **given)
    )
    assert batch.groups("image").counts.tolist() == [1, 2]


def test_an_older_transformers_is_refused_for_images(monkeypatch):
    tiny("llava")
    monkeypatch.setattr("transformers.__version__", "4.57.0")
    with pytest.raises(ImportError, match=r"images need transformers 5\.20 .* this is 4\.57\.0"):
        encode("llava")
