"""Small PDFs, and a model that outlines the ink on a page."""

import io

import numpy as np
from PIL import Image
from pycocotools import mask as coco_masks

from roiserve_client.cli import run_command
from roiserve_client.local import LocalClient
from roiserve_common.proto import messages

LOCKED = f"/Encrypt << /Filter /Standard /V 1 /R 2 /P -4 /O <{'1' * 64}> /U <{'2' * 64}> >>"


def pdf_page(ink="72 144 216 72 re f", size=(612, 792), more=""):
    """`ink` is in PDF's own terms: points, from the bottom left corner."""
    return f"/MediaBox [0 0 {size[0]} {size[1]}] {more}", ink


def pdf(*pages, catalog="", trailer=""):
    """A page that is None is one that the file has lost."""
    kids = " ".join(f"{3 + 2 * index} 0 R" for index in range(len(pages)))
    objects = [
        f"<< /Type /Catalog /Pages 2 0 R {catalog} >>",
        f"<< /Type /Pages /Kids [{kids}] /Count {len(pages)} >>",
    ]
    for page in pages:
        fields, ink = page or ("", "")
        own = f"<< /Type /Page /Parent 2 0 R {fields} /Contents {len(objects) + 2} 0 R >>"
        objects += [own if page else "null", f"<< /Length {len(ink)} >>\nstream\n{ink}\nendstream"]
    text, index = "%PDF-1.4\n", f"xref\n0 {len(objects) + 1}\n0000000000 65535 f \n"
    for number, body in enumerate(objects, 1):
        index += f"{len(text):010} 00000 n \n"
        text += f"{number} 0 obj\n{body}\nendobj\n"
    index += f"trailer\n<< /Size {len(objects) + 1} /Root 1 0 R {trailer} >>\n"
    return f"{text}{index}startxref\n{len(text)}\n%%EOF\n".encode()


class _Ink:
    """It gives one object, whose mask is all the dark pixels. Its label is no file's name."""

    def detect(self, request, timeout, headers):
        raw = request.raw_image
        if request.HasField("raw_image"):
            picture = Image.frombytes("RGB", (raw.width, raw.height), raw.data)
        else:
            picture = Image.open(io.BytesIO(request.image))
        assert not request.HasField("page")
        assert getattr(picture, "n_frames", 1) == 1
        response = messages.DetectResponse(width=picture.width, height=picture.height)
        ink = np.asarray(picture.convert("L")) < 128
        if ink.any():
            rle = coco_masks.encode(np.asfortranarray(ink, np.uint8))
            x, y, width, height = coco_masks.toBbox(rle)
            response.detections.add(
                label="../ink",
                class_id=1,
                score=0.9,
                box={"x1": x, "y1": y, "x2": x + width, "y2": y + height},
                mask={"height": picture.height, "width": picture.width, "counts": rle["counts"]},
            )
        return messages.DetectResult(response=response)

    def list_models(self):
        model = {"name": "ink", "labels": ["stamp", "../ink"], "category_ids": [3, 7]}
        sees = {"input_width": 1333, "input_height": 800}
        return messages.ListModelsResponse(models=[model | sees])

    def close(self):
        pass


def ink_model(*_):
    return LocalClient(_Ink())


def detect_ink(*arguments):
    """`roiserve detect`, in this process. Returns its status."""
    return run_command("roiserve", "detect", ["--local=ink", *map(str, arguments)], ink_model)


def sheet(box=None, size=(120, 80)):
    picture = Image.new("RGB", size, "white")
    if box:
        picture.paste("black", box)
    return picture


def save_scan(path, pictures, **options):
    pictures[0].save(path, save_all=True, append_images=pictures[1:], **options)
    return path
