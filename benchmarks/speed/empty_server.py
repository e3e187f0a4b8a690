"""The baseline: grpcio's threaded server, with a handler that parses nothing and does nothing."""

import sys
from concurrent.futures import ThreadPoolExecutor

import grpc

THREADS = 1  # more only contend for the interpreter, and make it slower

if __name__ == "__main__":
    server = grpc.server(ThreadPoolExecutor(THREADS))
    handlers = {"Decide": grpc.unary_unary_rpc_method_handler(lambda request, context: b"")}
    server.add_registered_method_handlers("offramp.v1.TerminalService", handlers)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    print(f"serving on 127.0.0.1:{port}", file=sys.stderr, flush=True)
    server.wait_for_termination()
