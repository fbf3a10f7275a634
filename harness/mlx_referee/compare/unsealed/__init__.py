"""Recognises the reports of release 7c762c0, which sealed no page.

Everything here, and in templates/compare/unsealed, is that release's wording. It never changes,
and no new report uses it.
"""
