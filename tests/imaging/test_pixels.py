"""One picture, saved in every way, must decode to the same canvas."""

import io
from pathlib import Path

import imagecodecs
import numpy as np
import pydicom
import pytest
import tifffile
from dicoms import write_dicom
from PIL import Image
from pydicom import uid
from pydicom.pixels import convert_color_space, get_decoder
from torchvision import transforms

from uwfmil.cohort.synthetic import draw_eye
from uwfmil.core.arrays import write_arrays
from uwfmil.core.errors import InputError
from uwfmil.core.keys import hash_file
from uwfmil.features.prepare import inspect_image
from uwfmil.features.store import ArrayStore
from uwfmil.imaging.canvas import load_canvas
from uwfmil.imaging.reasons import Rejected, Why
from uwfmil.imaging.resize import resize_grey
from uwfmil.imaging.settings import Images
from uwfmil.migrations.cache_layout import entry_file

RGB = np.array(draw_eye(0, size=(320, 256))) * np.array([1, 1, 0], np.uint8)
GREY = np.asarray(Image.fromarray(RGB).convert("L"))


def deep(values, bits=16):
    return np.rint(values / 255 * (2**bits - 1)).astype(np.uint16)


def coded(meaning, code=""):
    item = pydicom.Dataset()
    item.CodeValue = code
    item.CodeMeaning = meaning
    return item


def canvas(path, **settings):
    return load_canvas(Path(path), Images(**{"size": 224, **settings})).pixels.astype(int)


def turned(path, kind, **options):
    exif = Image.Exif()
    exif[274] = 6
    Image.fromarray(np.rot90(RGB)).save(path, kind, exif=exif, **options)


def jpeg_bytes():
    Image.fromarray(RGB).save(buffer := io.BytesIO(), "JPEG", quality=100, subsampling=0)
    return buffer.getvalue()


def pages(path, *each):
    with tifffile.TiffWriter(path) as tiff:
        for values, options in each:
            tiff.write(values, metadata=None, **options)


def bare_dicom(path):
    write_dicom(path, RGB)
    dataset = pydicom.dcmread(path)
    dataset.preamble = None
    del dataset.file_meta
    dataset.save_as(path, implicit_vr=True, little_endian=True)
    assert b"DICM" not in path.read_bytes()[:200]


VARYING = np.dstack([GREY, np.where(GREY > 0, 255, 0).astype(np.uint8)])
EXACT = {
    "tiff with a thumbnail first": lambda p: pages(p, (GREY[::8, ::8], {"subfiletype": 1}), (GREY, {})),
    "tiff with an unmarked thumbnail": lambda p: pages(p, (RGB[::5, ::5], {}), (RGB, {})),
    "tiff pyramid": lambda p: pages(p, (GREY, {"subifds": 1}), (GREY[::2, ::2], {"subfiletype": 1})),
    "tiff whose alpha varies": lambda p: Image.fromarray(VARYING).save(p, "TIFF"),
    "bmp": lambda p: Image.fromarray(RGB).save(p, "BMP"),
    "webp": lambda p: Image.fromarray(RGB).save(p, "WEBP", lossless=True),
    "dicom with no preamble": bare_dicom,
    "grey png": lambda p: Image.fromarray(GREY).save(p, "PNG"),
    "png with alpha": lambda p: Image.fromarray(RGB).convert("RGBA").save(p, "PNG"),
    "16-bit grey png": lambda p: Image.fromarray(deep(GREY)).save(p, "PNG"),
    "16-bit rgb png": lambda p: p.write_bytes(imagecodecs.png_encode(deep(RGB))),
    "turned png": lambda p: turned(p, "PNG"),
    "turned tiff": lambda p: turned(p, "TIFF"),
    "lzw tiff": lambda p: Image.fromarray(RGB).save(p, "TIFF", compression="tiff_lzw"),
    "grey tiff with alpha": lambda p: Image.fromarray(GREY).convert("LA").save(p, "TIFF"),
    "16-bit grey tiff": lambda p: tifffile.imwrite(p, deep(GREY), byteorder=">"),
    "16-bit rgb tiff": lambda p: tifffile.imwrite(p, deep(RGB)),
    "declared 12-bit tiff": lambda p: tifffile.imwrite(p, deep(RGB, 12), extratags=[(281, "H", 3, [4095] * 3)]),
    "planar tiff": lambda p: tifffile.imwrite(p, RGB.transpose(2, 0, 1), photometric="rgb", planarconfig="separate"),
    "two-sample tiff": lambda p: tifffile.imwrite(p, RGB[..., :2], photometric="minisblack", planarconfig="contig"),
    "two-page tiff": lambda p: tifffile.imwrite(p, RGB.transpose(2, 0, 1)[:2], imagej=True, metadata={"axes": "CYX"}),
    "white-is-zero tiff": lambda p: tifffile.imwrite(p, 255 - GREY, photometric="miniswhite"),
    "dicom": lambda p: write_dicom(p, RGB),
    "12-bit dicom": lambda p: write_dicom(p, deep(GREY, 12), "MONOCHROME2", 12),
    "inverted dicom": lambda p: write_dicom(p, 255 - GREY, "MONOCHROME1"),
    "rle dicom": lambda p: write_dicom(p, RGB, syntax=uid.RLELossless),
    "jpeg 2000 dicom": lambda p: write_dicom(p, RGB, syntax=uid.JPEG2000Lossless),
    "jpeg-ls dicom": lambda p: write_dicom(
        p, GREY, "MONOCHROME2", syntax=uid.JPEGLSLossless, frame=imagecodecs.jpegls_encode(GREY)
    ),
}
ROUNDED = {
    "ybr dicom": lambda p: write_dicom(p, convert_color_space(RGB, "RGB", "YBR_FULL"), "YBR_FULL"),
    "jpeg": lambda p: p.write_bytes(jpeg_bytes()),
    "turned jpeg": lambda p: turned(p, "JPEG", quality=100, subsampling=0),
    "jpeg dicom": lambda p: write_dicom(p, RGB, "YBR_FULL", syntax=uid.JPEGBaseline8Bit, frame=jpeg_bytes()),
}


@pytest.mark.parametrize("form", [*EXACT, *ROUNDED])
def test_the_same_picture(form):
    Image.fromarray(RGB).save("plain.png")
    (EXACT | ROUNDED)[form](Path("image"))
    assert np.abs(canvas("image") - canvas("plain.png")).max() <= (form in ROUNDED)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("kind", ["PNG", "TIFF"])
def test_every_orientation(kind, orientation):
    flipped = [GREY, GREY[:, ::-1], GREY[::-1, ::-1], GREY[::-1]]
    stored = [*flipped, GREY.T, np.rot90(GREY), GREY[::-1, ::-1].T, np.rot90(GREY, -1)][orientation - 1]
    exif = Image.Exif()
    exif[274] = orientation
    Image.fromarray(stored).save("image", kind, exif=exif)
    assert canvas("image", size="native")[0].tolist() == GREY.tolist()


@pytest.mark.parametrize("write", [tifffile.imwrite, lambda path, values: write_dicom(path, values, bits=16)])
def test_twelve_bits_in_sixteen_are_refused_by_name_until_declared(write):
    Image.fromarray(RGB).save("plain.png")
    write("a.tif", deep(RGB, 12))
    with pytest.raises(Rejected, match="fit in 12 bits"):
        canvas("a.tif")
    assert (canvas("a.tif", bit_depth=12) == canvas("plain.png")).all()


@pytest.mark.parametrize(
    "form", ["jpeg", "grey png", "16-bit rgb png", "16-bit rgb tiff", "two-page tiff", "dicom", "jpeg dicom"]
)
def test_part_of_a_file_is_unreadable(form, caplog):
    (EXACT | ROUNDED)[form](path := Path("image"))
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4])
    with pytest.raises(Rejected, match="unreadable"):
        canvas(path)
    assert not caplog.text


def test_blank_and_oversized_images(monkeypatch):
    Image.new("L", (300, 300), 128).save("flat.png")
    with pytest.raises(Rejected, match="blank"):
        canvas("flat.png")
    monkeypatch.setattr("uwfmil.imaging.samples.MAX_PIXELS", 1000)
    for form in ("jpeg", "lzw tiff", "dicom"):
        (EXACT | ROUNDED)[form](Path("image"))
        with pytest.raises(Rejected, match="too large"):
            canvas("image")


@pytest.mark.parametrize(
    "tags",
    [
        *({"SeriesDescription": text} for text in ("FA OPTOMAP", "FAFGreen", "FAG", "BAF", "Red-free", "ICGA", "OCT")),
        *({"ImageType": ["ORIGINAL", "PRIMARY", "", text]} for text in ("OPTOMAPPLUS AF", "REDFREE", "BLUE", "ICG")),
        *({"Modality": "OPT"}, {"Modality": "CT"}, {"SOPClassUID": "1.2.840.10008.5.1.4.1.1.77.1.5.4"}),
        *({"ContrastBolusAgent": "Fluorescein"}, {"ContrastBolusAgentSequence": [coded("Indocyanine green")]}),
        {"ChannelDescriptionCodeSequence": [coded("Red free")]},
    ],
    ids=lambda tags: str(next(iter(tags.values())))[:30],
)
def test_other_modalities_are_set_aside_unless_asked_for(tags):
    write_dicom("a.dcm", GREY, "MONOCHROME2", **tags)
    with pytest.raises(Rejected) as caught:
        canvas("a.dcm")
    assert caught.value.reason.why == Why.SET_ASIDE
    assert canvas("a.dcm", all_modalities=True).shape == (1, 224, 224)


def test_a_missing_decoder_is_not_a_corrupt_file(monkeypatch):
    EXACT["jpeg-ls dicom"](Path("a.dcm"))
    monkeypatch.setattr(get_decoder(uid.JPEGLSLossless), "_available", {})
    with pytest.raises(InputError, match=r"JPEG-LS.*\[dicom\]"):
        canvas("a.dcm")


def test_fast_decoding_is_close_to_torchvision_and_can_be_turned_off(real_data):
    plain = transforms.Compose([transforms.Resize((1024, 1024)), transforms.Grayscale()])
    for path in sorted((real_data / "optos-native").iterdir())[::4]:
        expected = np.asarray(plain(Image.open(path).convert("RGB")))
        assert 0 < np.abs(canvas(path, size=1024) - expected).mean() < 0.3
        assert (canvas(path, size=1024, fast_decode=False) == expected).all()


@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
def test_fast_colour_is_close_to_the_plain_canvas_and_leaves_a_small_file_alone(mode):
    draw_eye(0, size=(800, 640)).convert(mode).save("a.jpg", quality=95)
    fast, plain = (canvas("a.jpg", size=200, colour="rgb", fast_colour=fast) for fast in (True, False))
    assert 0 < np.abs(fast - plain).mean() < 1
    assert (canvas("a.jpg", size=200, colour="rgb", fast_colour=True, fast_decode=False) == plain).all()
    assert (canvas("a.jpg", size=300, colour="rgb", fast_colour=True) == canvas("a.jpg", size=300, colour="rgb")).all()


@pytest.mark.parametrize("size", [(100, 37), (320, 256), (700, 255)])
def test_our_resize_is_pillows_in_floating_point(size):
    expected = np.asarray(Image.fromarray(GREY).convert("F").resize(size, Image.Resampling.BILINEAR))
    assert np.abs(resize_grey(GREY, *size) - expected).max() < 0.501


def test_geometry_and_colour_settings():
    framed = np.zeros((400, 600, 3), np.uint8)
    framed[100:300, 200:300] = RGB[30:230, 110:210] | 32
    Image.fromarray(framed).save("a.png")
    assert canvas("a.png", size=300, keep_aspect=True).shape == (1, 200, 300)
    assert (
        canvas("a.png", size="native", colour="rgb", crop_to_retina=True) == framed[100:300, 200:300].transpose(2, 0, 1)
    ).all()
    assert (canvas("a.png", size="native", colour="green")[0] == framed[..., 1]).all()
    assert canvas("a.png", colour="red-green").any(axis=(1, 2)).tolist() == [True, True, False]


@pytest.mark.parametrize("words", ["RG OPTOMAP", "Color + OCT", "After dilation, far periphery", "RGB fundus"])
def test_colour_photographs_are_kept(words):
    lasers = [coded("Red"), coded("Green")]
    write_dicom("a.dcm", RGB, SeriesDescription=words, ChannelDescriptionCodeSequence=lasers, ContrastBolusAgent="NONE")
    assert canvas("a.dcm").shape == (1, 224, 224)


@pytest.mark.parametrize("second", [GREY[::-1], GREY[:200], RGB], ids=["alike", "smaller", "colour"])
def test_a_tiff_of_two_pictures_is_rejected_by_name(second):
    with tifffile.TiffWriter("a.tif") as tiff:
        tiff.write(GREY), tiff.write(second)
    with pytest.raises(Rejected, match="several images"):
        canvas("a.tif")


def test_what_an_older_decoder_cached_is_not_trusted():
    store = ArrayStore(Path("cache"))
    EXACT["tiff with a thumbnail first"](Path("a.tif"))
    write_dicom("a.dcm", GREY, "MONOCHROME2", SeriesDescription="FAG")
    for name in ("a.tif", "a.dcm"):
        write_arrays(entry_file(store.folder, hash_file(name)), {"signature": np.zeros(1)}, {"facts": {"width": 40}})
    assert inspect_image("a.tif", Images(), store).facts["width"] == 320
    assert "angiography" in inspect_image("a.dcm", Images(), store).facts["rejected"]


def cached_by_an_older_decoder(name):
    """A store with a stand-in for this file's canvas, under the hash that earlier releases knew it by."""
    store = ArrayStore(Path("cache"))
    with store.writing() as keep:
        arrays = {"pixels": np.zeros(1), "signature": np.zeros(1)}
        keep(hash_file(name), arrays, {"facts": {"width": -1, "burned_in": False}})
    return store


def is_taken_from_the_old_cache(name):
    return inspect_image(name, Images(size=224), cached_by_an_older_decoder(name)).facts.get("width") == -1


@pytest.mark.parametrize("form", ["jpeg", "grey png", "16-bit rgb png", "lzw tiff", "dicom", "jpeg dicom", "rle dicom"])
def test_files_that_decode_as_they_did_keep_their_cache(form):
    (EXACT | ROUNDED)[form](Path("image"))
    assert is_taken_from_the_old_cache("image")


@pytest.mark.parametrize("name", ["a.jfif", "a.png", "a.tif", "a.dcm", "a"])
def test_content_wins_over_a_suffix(name):
    Path("a.jpg").write_bytes(jpeg_bytes())
    Path(name).write_bytes(jpeg_bytes())
    assert (canvas(name) == canvas("a.jpg")).all()


def as_jpeg(pixels, **options):
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "JPEG", quality=100, **options)
    return buffer.getvalue()


def with_first_segment(jpeg, segment=b""):
    """In place of its JFIF marker."""
    assert jpeg[6:10] == b"JFIF"
    return jpeg[:2] + segment + jpeg[20:]


def adobe(transform):
    return b"\xff\xee\0\x0eAdobe\0\x64\0\0\0\0" + bytes([transform])


UNCONVERTED = io.BytesIO()
Image.frombytes("YCbCr", (320, 256), RGB.tobytes()).save(UNCONVERTED, "JPEG", quality=100, subsampling=0)
BASELINE = uid.JPEGBaseline8Bit
J2K = imagecodecs.jpeg2k_encode(RGB, level=0, codecformat="j2k", mct=True)
GREY_TAGS = {"SamplesPerPixel": 1, "PhotometricInterpretation": "MONOCHROME2"}
MISLEADING = {
    "planar": (BASELINE, jpeg_bytes(), {"PlanarConfiguration": 1}),
    "rows and columns swapped": (BASELINE, jpeg_bytes(), {"Rows": 320, "Columns": 256}),
    "too few rows": (BASELINE, jpeg_bytes(), {"Rows": 100}),
    "16 bits": (BASELINE, jpeg_bytes(), {"BitsAllocated": 16, "BitsStored": 12, "HighBit": 11}),
    "signed": (BASELINE, jpeg_bytes(), {"PixelRepresentation": 1}),
    "colour tagged as grey": (BASELINE, jpeg_bytes(), GREY_TAGS),
    "grey tagged as colour": (BASELINE, as_jpeg(GREY), {}),
    "ycbcr tagged as jpeg 2000's": (BASELINE, jpeg_bytes(), {"PhotometricInterpretation": "YBR_ICT"}),
    "subsampled, tagged as rgb": (BASELINE, with_first_segment(as_jpeg(RGB)), {"PhotometricInterpretation": "RGB"}),
    "adobe's ycbcr": (BASELINE, with_first_segment(jpeg_bytes(), adobe(1)), {"PhotometricInterpretation": "RGB"}),
    "adobe's rgb": (BASELINE, with_first_segment(UNCONVERTED.getvalue(), adobe(0)), {}),
    "jpeg 2000 tagged as ycbcr": (uid.JPEG2000Lossless, J2K, {}),
    "planar jpeg 2000": (uid.JPEG2000Lossless, J2K, {"PlanarConfiguration": 1, "PhotometricInterpretation": "RGB"}),
    "jpeg 2000 tagged as jpeg": (BASELINE, J2K, {}),
}


@pytest.mark.parametrize("form", MISLEADING)
@pytest.mark.parametrize("plugin", ["pylibjpeg", "pillow"])
def test_a_compressed_stream_wins_over_its_tags(form, plugin, monkeypatch):
    for decoder in map(get_decoder, (BASELINE, uid.JPEG2000, uid.JPEG2000Lossless)):
        monkeypatch.setattr(decoder, "_available", {plugin: decoder._available[plugin]})
    syntax, frame, tags = MISLEADING[form]
    write_dicom("a.dcm", RGB, "YBR_FULL", syntax=syntax, frame=frame)
    dataset = pydicom.dcmread("a.dcm")
    dataset.update(tags)
    dataset.save_as("a.dcm")
    expected = GREY[None] if form == "grey tagged as colour" else RGB.transpose(2, 0, 1)
    assert np.abs(canvas("a.dcm", size="native", colour="rgb") - expected).mean() < 1.5
    assert not is_taken_from_the_old_cache("a.dcm")


@pytest.mark.parametrize(
    "tags",
    [
        {"AcquisitionDeviceTypeCodeSequence": [coded("Spaltlampe", "397247004")]},
        {"AcquisitionDeviceTypeCodeSequence": [coded("", "R-1021B")]},
        {"AcquisitionDeviceTypeCodeSequence": [coded("Specular Microscope", "99")]},
        {"AnatomicRegionSequence": [coded("Hornhaut", "28726007")]},
        {"BodyPartExamined": "EYELID"},
        {"ManufacturerModelName": "BQ 900 Slit Lamp"},
        {"SOPClassUID": uid.VLEndoscopicImageStorage, "Modality": "OT"},
        *({"SeriesDescription": text} for text in ("Cornea OD", "Iris", "Meibography")),
        *({"SeriesDescription": text} for text in ("Slit-lamp OD", "External", "External eye", "Anterior segment")),
    ],
)
def test_photographs_of_the_front_of_the_eye_are_set_aside(tags):
    write_dicom("a.dcm", RGB, **tags)
    facts = inspect_image("a.dcm", Images(), cached_by_an_older_decoder("a.dcm")).facts
    assert facts["rejected"].startswith("set aside")
    assert canvas("a.dcm", all_modalities=True).shape == (1, 224, 224)


@pytest.mark.parametrize(
    "tags",
    [
        {"AcquisitionDeviceTypeCodeSequence": [coded("Fundus Camera", "409898007")]},
        {"AcquisitionDeviceTypeCodeSequence": [coded("Scanning Laser Ophthalmoscope", "392001008")]},
        {"AnatomicRegionSequence": [coded("Retina", "5665001")], "BodyPartExamined": "EYE"},
        {"ProtocolName": "Fundus and anterior segment", "SeriesDescription": "External referral"},
        {"ManufacturerModelName": "Slit lamp adapter", "SeriesDescription": "Fundus"},
        {"SeriesDescription": "IRIS screening"},
    ],
)
def test_fundus_photographs_that_name_their_instrument_are_kept(tags):
    write_dicom("a.dcm", RGB, **tags)
    assert canvas("a.dcm").shape == (1, 224, 224)


@pytest.mark.parametrize("tags", [{"PlanarConfiguration": None}, {"PhotometricInterpretation": "MONOCHROME1"}])
def test_uncompressed_colour_wins_over_tags_that_cannot_be_true(tags):
    write_dicom("a.dcm", RGB)
    dataset = pydicom.dcmread("a.dcm")
    dataset.update(tags)
    dataset.save_as("a.dcm")
    assert (canvas("a.dcm", size="native", colour="rgb") == RGB.transpose(2, 0, 1)).all()
    assert not is_taken_from_the_old_cache("a.dcm")


ALPHA = np.full(GREY.shape, 255, np.uint8)
ALPHA[:, :100] = 0
ALPHA[:, 100:130] = 102
CUT_OUT = np.where(ALPHA > 0, 255, 0)
PREMULTIPLIED = np.rint(RGB * (ALPHA[..., None] / 255)).astype(np.uint8)


def keyed(path, mode):
    """Level 255, which the picture lacks, is the transparent one."""
    image = Image.fromarray(np.where(ALPHA > 0, GREY, 255).astype(np.uint8)).convert(mode)
    image.save(path, "PNG", transparency=(255, 255, 255) if mode == "RGB" else 255)


def deep_keyed(path):
    Image.fromarray(deep(np.where(ALPHA > 0, GREY, 255))).save(path, "PNG", transparency=65535)


RGBA = np.dstack([RGB, ALPHA])
LA = np.dstack([GREY, ALPHA])
TRANSPARENT = {
    "rgba png": (ALPHA, lambda p: Image.fromarray(RGBA).save(p, "PNG")),
    "la png": (ALPHA, lambda p: Image.fromarray(LA).save(p, "PNG")),
    "16-bit rgba png": (ALPHA, lambda p: p.write_bytes(imagecodecs.png_encode(deep(RGBA)))),
    "16-bit la png": (ALPHA, lambda p: p.write_bytes(imagecodecs.png_encode(deep(LA)))),
    "palette png": (CUT_OUT, lambda p: keyed(p, "P")),
    "keyed grey png": (CUT_OUT, lambda p: keyed(p, "L")),
    "keyed rgb png": (CUT_OUT, lambda p: keyed(p, "RGB")),
    "keyed 16-bit png": (CUT_OUT, deep_keyed),
    "rgba tiff": (ALPHA, lambda p: Image.fromarray(RGBA).save(p, "TIFF")),
    "la tiff": (ALPHA, lambda p: Image.fromarray(LA).save(p, "TIFF")),
    "16-bit rgba tiff": (ALPHA, lambda p: tifffile.imwrite(p, deep(RGBA))),
    "planar rgba tiff": (
        ALPHA,
        lambda p: tifffile.imwrite(p, RGBA.transpose(2, 0, 1), photometric="rgb", planarconfig="separate"),
    ),
    "premultiplied tiff": (
        ALPHA,
        lambda p: tifffile.imwrite(p, np.dstack([PREMULTIPLIED, ALPHA]), extrasamples=["assocalpha"]),
    ),
}


@pytest.mark.parametrize("form", TRANSPARENT)
def test_what_is_transparent_is_black(form):
    alpha, write = TRANSPARENT[form]
    write(Path("image"))
    found = canvas("image", size="native")[0]
    assert GREY[:, :100].mean() > 20
    assert not found[:, :100].any()
    assert np.abs(found - GREY * (alpha / 255)).max() < 1.5
    assert not is_taken_from_the_old_cache("image")
