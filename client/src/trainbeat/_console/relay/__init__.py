"""The process that passes a job's output on, byte for byte, and gives copies of it to taps.

It is the only thing between the job and its output, so it does nothing else, and waits only where the job would have
waited: for whoever reads that output. A tap that is not read loses its oldest records. One relay serves all of a job's
processes on a host, with a thread for each, and exits when the last of them has closed its output.

What Python prints does not pass through here: the job writes that itself, and sends a copy. See ../direct.py.

    in the job and the relay   protocol.py      the job's requests, and the spare ends of a stream
                               fds.py           pipes, sockets and files
    in a tap's reader too      records.py       what a tap carries
    the relay                  process.py       its start, and its standby
                               session.py       one process's streams and taps

The relay imports this folder as a package of its own, without the rest of `trainbeat`, to start quickly and stay small.
That is why the imports here are relative.
"""

MAIN = "import sys; sys.path.append(sys.argv[1]); from relay.process import main; main()"
