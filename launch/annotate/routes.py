"""The page's HTTP API: which request calls which method. A route returns an EncodedImage or a JSON value."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from dotseg.launch.annotate.encoded_images import encode_image
from dotseg.launch.annotate.session import AnnotationSession
from dotseg.launch.annotate.units import Edit

if TYPE_CHECKING:
    from dotseg.launch.annotate.audit_service import AuditService
    from dotseg.launch.annotate.gallery_service import GalleryService
    from dotseg.launch.annotate.grid_service import GridAnnotationService
    from dotseg.launch.annotate.tile_service import TileAnnotationService


class Request(NamedTuple):
    """A parsed request. `path` has the segments after the access token, and `body` is decoded JSON or None."""

    method: str
    path: list[str]
    query: Mapping[str, str]
    body: Any


Router = Callable[[Request], Any]


def create_tile_router(service: "TileAnnotationService") -> Router:
    """Return the router of the nuclei page. It raises LookupError for an unknown route."""
    return partial(_route_tile_request, service, AnnotationSession(service))


def create_audit_router(service: "AuditService") -> Router:
    """Return the router of the audit page. It raises LookupError for an unknown route."""
    return partial(_route_audit_request, service, AnnotationSession(service))


def create_gallery_router(service: "GalleryService") -> Router:
    """Return the router of the gallery. It raises LookupError for an unknown route."""
    return partial(_route_gallery_request, service, AnnotationSession(service))


def create_grid_router(service: "GridAnnotationService") -> Router:
    """Return the router of the grid page. It raises LookupError for an unknown route."""
    return partial(_route_grid_request, service, AnnotationSession(service))


def _route_tile_request(service: "TileAnnotationService", session: AnnotationSession, request: Request) -> Any:
    match request.method, request.path:
        case "POST", ["next"]:
            return service.select_next_unit(request.body["restart"], request.body["current_unit"])
        case "GET", ["unit-at", image_key]:
            return service.find_unit_at(image_key, float(request.query["x"]), float(request.query["y"]))
    return _route_nuclei_request(service, session, request)


def _route_audit_request(service: "AuditService", session: AnnotationSession, request: Request) -> Any:
    match request.method, request.path:
        case "POST", ["plan"]:
            return service.extend_plan(int(request.body["tile_count"]))
    return _route_nuclei_request(service, session, request)


def _route_nuclei_request(
    service: "TileAnnotationService | AuditService", session: AnnotationSession, request: Request
) -> Any:
    match request.method, request.path:
        case "GET", ["unit", unit_id]:
            return service.describe_unit(unit_id)
        case "GET", ["image", unit_id]:
            return encode_image(service.read_view(unit_id))
        case "GET", ["overview", image_key]:
            return encode_image(service.render_overview(image_key))
        case "POST", ["outlines", unit_id]:
            outlines_xy = service.trace_outlines(unit_id, request.body["clicks"], request.body["other_clicks"])
            return outlines_xy.round(1).tolist()
    return _route_session_request(session, request)


def _route_gallery_request(service: "GalleryService", session: AnnotationSession, request: Request) -> Any:
    match request.method, request.path:
        case "POST", ["next"]:
            return service.select_next_unit()
        case "GET", ["unit", unit_id]:
            return service.describe_unit(unit_id)
        case "GET", ["image", unit_id]:
            return encode_image(service.read_view(unit_id))
    return _route_session_request(session, request)


def _route_grid_request(service: "GridAnnotationService", session: AnnotationSession, request: Request) -> Any:
    match request.method, request.path:
        case "GET", ["scan", key]:
            return service.describe_scan(key)
        case "GET", ["unit", unit_id]:
            return service.describe_unit(unit_id)
        case "GET", ["outline", key, slice_index]:
            return service.trace_outline(key, int(slice_index))
        case "GET", ["image", key, slice_index]:
            query = request.query
            window = int(query["sequence"]), float(query["low"]), float(query["high"])
            return encode_image(service.render_slice(key, int(slice_index), *window))
    return _route_session_request(session, request)


def _route_session_request(session: AnnotationSession, request: Request) -> Any:
    match request.method, request.path:
        case "GET", ["project"]:
            return session.describe_project()
        case "GET", ["state"]:
            return session.read_state(request.query.get("unit"))
        case "POST", ["edit"]:
            return session.submit_edit(Edit.model_validate(request.body))
        case "POST", ["position"]:
            return session.save_position(dict(request.body))
    raise LookupError(request.path)
