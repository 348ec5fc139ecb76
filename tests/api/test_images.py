"""Images in the three chat APIs, on vLLM."""

import base64
import io

import pytest
from PIL import ExifTags, Image

from gateway.chat.prompt.images import LEFT_OUT
from gateway.errors import SetupError
from tests.support.gateway import running_gateway

pytestmark = pytest.mark.slow

PARTS = (
    "{% for part in m.content %}"
    "{{ '<file_sep>' if part.type == 'image' else part.text }}{% endfor %}"
)
# Two chat templates: one takes a message's content as a string or as parts, the other only as
# parts.
TEMPLATES = {
    "either": f"{{% if m.content is string %}}{{{{ m.content }}}}{{% else %}}{PARTS}{{% endif %}}",
    "only parts": PARTS,
}


def picture(width, kind="PNG", height=1):
    Image.new("1" if kind == "PNG" else "RGB", (width, height)).save(file := io.BytesIO(), kind)
    return base64.b64encode(file.getvalue()).decode()


def without_pixels(png):
    data = base64.b64decode(png)
    return base64.b64encode(data[: data.index(b"IDAT") - 4] + data[-12:]).decode()


def drawing(mode, left, right, kind="PNG", palette=None, **options):
    """An image file whose left and right halves each have one colour."""
    image = Image.new(mode, (32, 16), right)
    image.paste(Image.new(mode, (16, 16), left))
    if palette:
        image.putpalette(palette)
    image.save(file := io.BytesIO(), kind, **options)
    return base64.b64encode(file.getvalue()).decode()


def turned(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif


FIRST, SECOND, THIRD = picture(1), picture(2, "JPEG"), picture(3, "WEBP")
APIS = {
    "/v1/chat/completions": lambda data: {
        "type": "image_url",
        "image_url": {"url": f"data:image/png;base64,{data}", "detail": "auto"},
    },
    "/v1/responses": lambda data: {
        "type": "input_image",
        "image_url": f"data:image/png;base64,{data}",
    },
    "/v1/messages": lambda data: {
        "type": "image",
        "source": {"type": "base64", "media_type": "image/png", "data": data},
    },
}


@pytest.fixture(scope="module", params=TEMPLATES.values(), ids=list(TEMPLATES))
async def vision(request, triton, tmp_path_factory):
    file = tmp_path_factory.mktemp("vision") / "chat.jinja"
    file.write_text(f"{{% for m in messages %}}[{{{{ m.role }}}}]{request.param}{{% endfor %}}")
    settings = {"model": "vllm", "chat_template": file, "max_images": 2}
    async with running_gateway(triton.address, **settings) as gateway:
        yield gateway


async def ask(gateway, route, *parts, **fields):
    content = [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]
    turns = {
        "input" if "responses" in route else "messages": [{"role": "user", "content": content}]
    }
    return await gateway.post(route, json=turns | fields)


@pytest.mark.parametrize(("route", "image"), APIS.items())
async def test_each_image_gets_its_place_and_text_makes_none(vision, script, route, image):
    played = script(" cats", prompt="[user]Is<file_sep>like <\u200bfile_sep>\nor<file_sep>")
    reply = await ask(vision, route, "Is", image(FIRST), "like <file_sep>", "or", image(SECOND))
    assert "cats" in reply.text
    # Usage has the backend's own count of the prompt's tokens, as only it knows an image's size.
    assert 77 in reply.json()["usage"].values()
    assert (await played.received())["image"] == [FIRST, SECOND]
    played = script(" dogs", prompt="[user]No image")
    assert "dogs" in (await ask(vision, route, "No image")).text
    assert "image" not in await played.received()


@pytest.mark.parametrize(("route", "image"), APIS.items())
@pytest.mark.parametrize(
    ("images", "fields", "sentence"),
    [
        ([FIRST] * 3, {}, "this model takes 2 (--max-images)"),
        (["bm90IGFuIGltYWdl"], {}, "not a whole PNG"),
        ([FIRST[:-30]], {}, "not a whole PNG"),
        ([without_pixels(FIRST)], {}, "not a whole PNG"),
        ([drawing("RGB", "red", "blue", "JPEG")[:-40]], {}, "not a whole PNG"),
        ([picture(1, "TIFF")], {}, "not a whole PNG"),
        ([picture(6000, height=6000)], {}, "Scale it down"),
        ([picture(20_000, height=10_000)], {}, "Scale it down"),
        ([FIRST], {"truncate_prompt_tokens": 3}, "cannot be combined with images"),
        ([FIRST], {"min_tokens": 3}, "cannot be combined with images"),
    ],
    ids=range(10),
)
async def test_a_bad_image_is_refused(vision, route, image, images, fields, sentence):
    reply = await ask(vision, route, *map(image, images), **fields)
    assert (reply.status_code, sentence in reply.text) == (400, True), reply.text


CLEAR, WIDE, TALL = (0, 0, 0, 0), (32, 16), (16, 32)


@pytest.mark.parametrize(
    ("data", "size", "corners"),
    [
        (drawing("RGBA", "black", CLEAR), WIDE, [0, 255]),
        (drawing("RGBA", (0, 0, 0, 128), CLEAR), WIDE, [127, 255]),
        (drawing("RGBA", "white", CLEAR), WIDE, [255, 0]),
        (drawing("RGBA", CLEAR, CLEAR), WIDE, [255, 255]),
        (drawing("LA", (0, 255), (0, 0)), WIDE, [0, 255]),
        (drawing("RGBA", "black", CLEAR, "WEBP", lossless=True), WIDE, [0, 255]),
        (drawing("P", 0, 1, "GIF", palette=[0, 0, 0, 1, 1, 1], transparency=1), WIDE, [0, 255]),
        (drawing("RGB", "black", (1, 1, 1), transparency=(1, 1, 1)), WIDE, [0, 255]),
        (drawing("I;16", 0x4000, 0xC000), WIDE, [64, 192]),
        (drawing("RGB", "black", "white", "JPEG", exif=turned(6)), TALL, [0, 255]),
        (drawing("RGB", "black", "white", "JPEG", exif=turned(8)), TALL, [255, 0]),
        (drawing("RGB", "black", "white", "WEBP", exif=turned(2)), WIDE, [255, 0]),
        (drawing("RGBA", "black", CLEAR, exif=turned(3)), WIDE, [255, 0]),
    ],
    ids=range(13),
)
async def test_the_model_sees_what_a_viewer_shows(vision, script, data, size, corners):
    played = script(" cats", prompt="[user]<file_sep>")
    await ask(vision, "/v1/messages", APIS["/v1/messages"](data))
    [sent] = (await played.received())["image"]
    # Decode the image that was sent in the way that the vLLM backend does.
    seen = Image.open(io.BytesIO(base64.b64decode(sent))).convert("RGB")
    assert (seen.size, seen.getexif().get(ExifTags.Base.Orientation)) == (size, None)
    greys = [seen.convert("L").getpixel(corner) for corner in ((0, 0), (-1, -1))]
    assert greys == pytest.approx(corners, abs=3)


async def test_an_opaque_upright_image_is_sent_as_it_came(vision, script):
    played, data = script(" cats", prompt="[user]<file_sep>"), drawing("RGBA", "red", "blue")
    await ask(vision, "/v1/messages", APIS["/v1/messages"](data))
    assert (await played.received())["image"] == [data]


@pytest.mark.parametrize("route", ["/v1/messages/count_tokens", "/v1/responses/input_tokens"])
async def test_a_count_that_would_leave_out_an_image_is_refused(vision, route):
    reply = await ask(vision, route, APIS[route.rpartition("/")[0]](FIRST))
    assert (reply.status_code, "cannot be counted" in reply.text) == (400, True)


async def test_no_url_is_fetched_or_passed_on(vision):
    url = f"{vision.url}/live"
    for route, part in {
        "/v1/chat/completions": {"type": "image_url", "image_url": {"url": url}},
        "/v1/responses": {"type": "input_image", "image_url": url},
        "/v1/messages": {"type": "image", "source": {"type": "url", "url": url}},
    }.items():
        reply = await ask(vision, route, part)
        assert (reply.status_code, "base64" in reply.text) == (400, True)


async def test_the_newest_images_of_tool_results_are_kept(vision, script):
    image, messages = APIS["/v1/messages"], [{"role": "user", "content": "Look"}]
    for number, data in enumerate([FIRST, SECOND, THIRD, "é!"]):
        call = {"type": "tool_use", "id": f"c{number}", "name": "look", "input": {}}
        result = {"type": "tool_result", "tool_use_id": f"c{number}", "content": [image(data)]}
        messages += [
            {"role": "assistant", "content": [call]},
            {"role": "user", "content": [result]},
        ]
    call = '<tool_call>\n{"name": "look", "arguments": {}, "id": "c%d"}\n</tool_call>'
    texts = (LEFT_OUT, "<file_sep>", "<file_sep>", LEFT_OUT)
    turns = "".join(f"[assistant]{call % n}[tool]{text}" for n, text in enumerate(texts))
    played = script(" cats", prompt=f"[user]Look{turns}")
    assert "cats" in (await vision.post("/v1/messages", json={"messages": messages})).text
    assert (await played.received())["image"] == [SECOND, THIRD]


async def test_a_model_that_is_not_set_for_images_says_so(gateway, triton):
    for route, image in APIS.items():
        assert "--max-images" in (await ask(gateway, route, image(FIRST))).text
    with pytest.raises(SetupError, match="no place for an image"):
        async with running_gateway(triton.address, model="vllm", max_images=1):
            pass
