# With no IP address on the port, the default GID still connects a pair and a tag list's own QP.
#: needs test:suite
#: quick --link eth --cards 1
#: spoils-guest

ip address flush dev net0
prints 'result: ok\. 2 passed' suite it_loops_back_through_each messages_of_every_size_arrive_whole
