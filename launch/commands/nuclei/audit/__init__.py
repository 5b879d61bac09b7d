"""`dotseg nuclei audit` without its page: drawing the sample, answering from click files, and the outputs."""
