"""Runs under VTK: `read PATH...` pickles every step of each .pvd file.

Only ParaView has a reader for .pvd. So VTK's XML parser reads that, and VTK's readers each step.
"""

import os
import pickle
import sys
from xml.etree import ElementTree

from vtkmodules.util.numpy_support import vtk_to_numpy
from vtkmodules.vtkCommonCore import vtkOutputWindow, vtkStringOutputWindow
from vtkmodules.vtkIOXML import vtkXMLPImageDataReader, vtkXMLPPolyDataReader
from vtkmodules.vtkIOXMLParser import vtkXMLDataParser


def plain(array):
    if array.IsA("vtkStringArray"):
        return [array.GetValue(index) for index in range(array.GetNumberOfValues())]
    values = vtk_to_numpy(array)
    return {"dtype": str(values.dtype), "shape": values.shape, "items": values.tolist()}


def arrays_in(data):
    arrays = map(data.GetAbstractArray, range(data.GetNumberOfArrays()))
    return {array.GetName(): plain(array) for array in arrays}


def read_step(path):
    reader = vtkXMLPImageDataReader() if path.endswith(".pvti") else vtkXMLPPolyDataReader()
    reader.SetFileName(path)
    reader.Update()
    data = reader.GetOutput()
    step = {
        "pieces": reader.GetNumberOfPieces(),
        "nodes": arrays_in(data.GetPointData()),
        "cells": arrays_in(data.GetCellData()),
        "fields": arrays_in(data.GetFieldData()),
    }
    if path.endswith(".pvti"):
        return {**step, "grid": (data.GetDimensions(), data.GetOrigin(), data.GetSpacing())}
    vertices = vtk_to_numpy(data.GetVerts().GetConnectivityArray()).tolist()
    points = plain(data.GetPoints().GetData())
    return {**step, "points": points, "vertices": (data.GetNumberOfVerts(), vertices)}


def read(path):
    # This stricter parser has to accept the file too.
    count = len(ElementTree.parse(path).findall("Collection/DataSet"))
    parser = vtkXMLDataParser()
    parser.SetFileName(path)
    assert parser.Parse() and parser.GetRootElement().GetAttribute("type") == "Collection"
    collection = parser.GetRootElement().FindNestedElementWithName("Collection")
    assert collection.GetNumberOfNestedElements() == count
    return [
        {
            "time": float(element.GetAttribute("timestep")),
            **read_step(os.path.join(os.path.dirname(path), element.GetAttribute("file"))),
        }
        for element in map(collection.GetNestedElement, range(count))
    ]


if __name__ == "__main__":
    messages = vtkStringOutputWindow()
    vtkOutputWindow.SetInstance(messages)
    with open("found.pickle", "wb") as file:
        pickle.dump({path: read(path) for path in sys.argv[2:]}, file, protocol=4)
    assert not messages.GetOutput(), messages.GetOutput()
