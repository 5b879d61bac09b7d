"""Readers of the point annotations (clicks) and shapes that annotation tools export.

Every reader converts to the corner convention, in which pixel i spans [i, i + 1).
"""
