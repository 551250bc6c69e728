"""Generated DICOM files, with a made-up name in their headers."""

import pydicom
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.encaps import encapsulate

NAME = "Zzyzx^Madeup"


def write_dicom(path, pixels, photometric="RGB", bits=8, syntax=None, frame=None, **tags):
    """`frame` is the image already compressed as `syntax`."""
    dataset = Dataset()
    dataset.file_meta = FileMetaDataset()
    dataset.SOPClassUID = "1.2.840.10008.5.1.4.1.1.77.1.5.1"
    dataset.update(
        {"PatientName": NAME, "PatientID": "ZZ-4711", "Modality": "OP", "SeriesDescription": "RG OPTOMAP", **tags}
    )
    dataset.set_pixel_data(pixels, photometric, bits)
    if frame:
        dataset.file_meta.TransferSyntaxUID, dataset.PixelData = syntax, encapsulate([frame])
        dataset["PixelData"].VR = "OB"
    elif syntax:
        dataset.compress(syntax)
    pydicom.dcmwrite(path, dataset, enforce_file_format=True)
