"""An MCP server on the official SDK that is its own authorization server. It prints its port.

Each token lasts two seconds, and each refresh token works once.
"""

import secrets
import socket
import time

import uvicorn
from mcp.server.auth.middleware.auth_context import get_access_token
from mcp.server.auth.provider import (
    AccessToken,
    AuthorizationCode,
    RefreshToken,
    construct_redirect_uri,
)
from mcp.server.auth.settings import AuthSettings, ClientRegistrationOptions
from mcp.server.mcpserver import MCPServer
from mcp.shared.auth import OAuthToken


class Provider:
    def __init__(self):
        self.known = {}

    async def get_client(self, client_id):
        return self.known.get(client_id)

    async def register_client(self, client_info):
        self.known[client_info.client_id] = client_info

    async def authorize(self, client, params):
        code = secrets.token_hex()
        fields = params.model_dump(exclude={"state", "scopes"})
        self.known[code] = AuthorizationCode(code=code, scopes=[], expires_at=time.time() + 60, client_id=client.client_id, **fields)
        return construct_redirect_uri(str(params.redirect_uri), code=code, state=params.state)

    async def load_authorization_code(self, client, code):
        return self.known.pop(code, None)

    async def exchange_authorization_code(self, client, *_):
        access, refresh, fields = secrets.token_hex(), secrets.token_hex(), {"client_id": client.client_id, "scopes": []}
        self.known[access] = AccessToken(token=access, expires_at=int(time.time()) + 4, resource=f"{url}/mcp", **fields)
        self.known[refresh] = RefreshToken(token=refresh, **fields)
        return OAuthToken(access_token=access, refresh_token=refresh, expires_in=2)

    async def load_access_token(self, token):
        return self.known.get(token)

    load_refresh_token = load_authorization_code
    exchange_refresh_token = exchange_authorization_code


listener = socket.create_server(("127.0.0.1", 0))
url = f"http://127.0.0.1:{listener.getsockname()[1]}"
settings = AuthSettings(issuer_url=url, resource_server_url=f"{url}/mcp", client_registration_options=ClientRegistrationOptions(enabled=True))
server = MCPServer("notes", auth=settings, auth_server_provider=Provider(), log_level="ERROR")


@server.tool()
def get_greeting() -> str:
    """Greets the caller."""
    return f"Hello, bearer of {get_access_token().token}"


print(listener.getsockname()[1], flush=True)
uvicorn.Server(uvicorn.Config(server.streamable_http_app(), log_level="error")).run([listener])
