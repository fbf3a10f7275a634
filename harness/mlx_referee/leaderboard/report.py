"""The standings in words, for a maintainer."""

from mlx_referee.leaderboard.standings import Listing, Season


def summary_of(listing: Listing) -> str:
    facts = [f"#{listing.rank}" if listing.rank else "", listing.standing]
    if measure := listing.measure:
        facts.append("{:.3f} ({:.3f} to {:.3f})".format(*measure))
    facts.append(listing.run.origin.author)
    facts.append(f"attempt {listing.attempt} of {listing.run.attempts}" if listing.attempt else "")
    return ", ".join(filter(None, facts))


def describe(season: Season, run: str) -> list[str]:
    """These go to a step summary as Markdown, so they quote nothing that a stranger wrote."""
    listing = season.listings[run]
    facts = [f"Run {run}, in season {season.number}: {listing.standing.meaning}"]
    if listing.rank is not None:
        facts.append(f"Its rank is {listing.rank} of {len(season.ranking)}.")
    if listing.attempt is not None:
        facts.append(f"It is attempt {listing.attempt} of {listing.run.attempts} for its author.")
    return [" ".join(facts), *next_step(season)]


def next_step(season: Season) -> list[str]:
    """Only the best challenger: if it takes the record, the others have a new holder to beat."""
    if not (challengers := season.challengers):
        return []
    challenger, holder = challengers[0], season.holder
    how = f"against {_code(holder)}" if holder else "once more"
    return [f"To confirm {challenger.run.id}, start an official run of {_code(challenger)} {how}."]


def _code(listing: Listing) -> str:
    run, pull = listing.run, listing.run.origin.pull_request
    code = run.commit or f"the submission of {run.id}"
    return f"{code} (pull request {pull})" if pull else code
