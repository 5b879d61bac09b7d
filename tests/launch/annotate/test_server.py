import pytest
import requests


def test_other_hosts_origins_and_tokens_are_forbidden(grids):
    url = grids.serve()
    assert grids.server.server_address[0] == "127.0.0.1"
    assert requests.get(url + "project").json()["scans"][0]["name"] == "a"
    for headers in ({"Host": "elsewhere.invalid"}, {"Origin": "http://elsewhere.invalid"}):
        assert requests.get(url + "project", headers=headers).status_code == 403
    response = requests.get(url.replace(grids.server.access_token, "outdated"))
    assert response.status_code == 403
    assert response.text.startswith("This address is no longer valid")
    assert requests.get(url.removesuffix("/")).url == url


def test_address_survives_a_restart_only_while_its_token_is_private(grids):
    url = grids.serve()
    assert grids.serve() == url
    (token_path,) = grids.grids.glob(".dotseg-page/token-*")
    assert token_path.stat().st_mode & 0o777 == 0o600
    token_path.chmod(0o644)
    assert grids.serve() != url


def test_closed_server_does_not_answer_on_a_persistent_connection(grids):
    url = grids.serve()
    with requests.Session() as connection:
        assert connection.get(url + "project").ok
        grids.stop_server()
        with pytest.raises(requests.ConnectionError):
            connection.get(url + "project")


@pytest.mark.parametrize("body", [[], {"id": "a"}, {"id": "a", "visible_unit": None, "units": {}}])
def test_malformed_edit_is_a_bad_request(grids, body):
    assert requests.post(grids.serve() + "edit", json=body).status_code == 400
