"""The bounds on what callers can make the gateway hold, and on how long it waits."""

BODY_BYTES = 32 * 2**20
HELD_BYTES = 256 * 2**20  # of all bodies together
HELD_BYTES_PER_TENANT = HELD_BYTES // 2
HEADERS = 100
LINE_BYTES = 8190  # of the request line, or of one header
HEAD_BYTES = 64 * 2**10  # of the request line and all headers
CONNECTIONS = 4096
SURPLUS_CONNECTIONS = 128  # accepted beyond those, only to be told why they are refused
BUFFER_BYTES = 64 * 2**10  # reading from a socket pauses at twice this

HEAD_S = 10.0  # for a TLS handshake, and for a request's line and headers
BODY_PAUSE_S = 10.0
BODY_BYTES_PER_S = 10_000.0  # the lowest mean rate, after one such pause
UNREAD_REPLY_S = 30.0
IDLE_CALLER_S = 75.0

CONNECT_S = 2.0
# Under the 2 s after which gunicorn closes an idle connection, and uvicorn's 5 s. A request sent
# just as the server closes cannot be told from one that crashed it.
IDLE_SERVER_S = 1.5
ABANDONED_S = 30.0  # for a server to finish a request that nobody waits for
