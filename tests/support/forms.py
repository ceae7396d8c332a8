from tests.support.http import send


def send_form(service, path, fields, headers=None):
    """As multipart/form-data."""
    parts = (
        f'--edge\r\nContent-Disposition: form-data; name="{name}"\r\n\r\n'.encode()
        + (value if isinstance(value, bytes) else str(value).encode(errors="surrogatepass"))
        for name, value in fields.items()
    )
    kind = {"Content-Type": "multipart/form-data; boundary=edge"}
    return send(service, path, b"\r\n".join([*parts, b"--edge--"]), kind | (headers or {}))
