"""The files and folders in which secrets are commonly kept."""

import fnmatch
import re
from pathlib import Path


def _any_of(*patterns: str) -> re.Pattern[str]:
    """Each is matched against a path's end. In any case, as Windows and macOS do."""
    return re.compile("|".join(fnmatch.translate(f"*/{each}") for each in patterns), re.IGNORECASE)


_FOLDERS = _any_of(
    *(".ssh", ".gnupg", ".aws", ".azure", ".oci", ".kube", ".kaggle", ".secrets"),
    *(".config/gcloud", ".config/gh", ".config/rclone"),
)
_PLACES = _any_of(
    *(".docker/config.json", ".dvc/config.local", ".huggingface/token", "huggingface/token"),
    *("huggingface/stored_tokens", ".cargo/credentials.toml"),
)
_NAMES = _any_of(
    *(".env", ".env[._-]*", "*.env", ".envrc", ".secrets", ".netrc", "_netrc", ".git-credentials"),
    *(".pypirc", ".npmrc", ".pgpass", ".s3cfg", ".boto", ".dockercfg", ".vault-token"),
    *(".databrickscfg", ".comet.config", ".hf_token", "kaggle.json", "rclone.conf"),
    *("id_rsa*", "id_dsa*", "id_ecdsa*", "id_ed25519*"),
    *("*.pem", "*.key", "*.p12", "*.pfx", "*.ppk", "*.jks", "*.keytab"),
    *("credentials", "*credentials.json", "client_secret*.json", "service[-_]account*.json"),
    *(
        f"{stem}.{end}"
        for stem in ("secrets", ".secrets")
        for end in ("json", "toml", "yaml", "yml")
    ),
    *("kubeconfig", "kubeconfig.yaml", "*.kubeconfig", "*.tfstate", "*.tfstate.backup"),
)
_HARMLESS = _any_of("*.example", "*.sample", "*.template", "*.pub", "*.py")
# With the start of the key itself, since code may mention the heading.
_PRIVATE_KEY = re.compile(
    rb"-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----(\s|\\[rn])+(Proc-Type:|[A-Za-z0-9+/]{40})"
    rb"|client-key-data: +[A-Za-z0-9+/]{40}"
)
_START_BYTES = 16 << 10


def is_named_as_secret(path: Path, is_folder: bool) -> bool:
    if is_folder:
        return bool(_FOLDERS.match(path.as_posix()))
    name = f"/{path.name}"
    return bool(
        _PLACES.match(path.as_posix()) or (_NAMES.match(name) and not _HARMLESS.match(name))
    )


def holds_private_key(file: Path) -> bool:
    """Keys for SSH and for cloud accounts go by any name."""
    with file.open("rb") as stream:
        return bool(_PRIVATE_KEY.search(stream.read(_START_BYTES)))
