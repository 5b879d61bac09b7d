"""Reading 2-D images and whole slides: a file gives a `Raster`, from which an `ImageReader` serves 8-bit RGB."""
