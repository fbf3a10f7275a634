exec python drafter.py
