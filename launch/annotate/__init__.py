"""The labelling page: a local web application for annotating nuclei and point grids.

routing: server.py (HTTP), routes.py
editing: units.py (the protocol's types), session.py (revision checks), tile_service.py, grid_service.py,
         audit_service.py
storage: project.py, tile_files.py, tile_features.py, grid_files.py
models:  tile_images.py, tile_choice.py, training.py, grid_suggestions.py, background.py
client:  page/
"""
