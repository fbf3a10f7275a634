"""The trust boundary: sandboxes, their process trees, and the client that talks to a worker.

In the order in which a submission meets them:

overlay     takes a commit's editable paths, and refuses the rest (with git and checkout)
selftest    tries each sandbox, and chooses one
launcher    decides a worker's mounts, caps and environment
toolchains  finds the compilers that only a transform gets
sandbox     confines the command (with linux, landlock_entry and seatbelt)
supervisor  starts the command, and kills all that it leaves
tree        holds the pipe, freezes and thaws, and checks the caps (with caps, cgroup and members)
client      checks each reply
devices     watches for work that is left on a GPU
"""
