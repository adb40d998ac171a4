from trainbeat.cli import main

main()
