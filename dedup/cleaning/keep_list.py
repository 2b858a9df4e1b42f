"""The languages that a source keeps."""

from mallam.language_codes import check_keep_list

__all__ = ["check_keep_list"]
