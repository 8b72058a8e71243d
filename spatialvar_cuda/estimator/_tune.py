T=dict(w0=1.0,w1=1.0,lr=1.0,lr2=1.0,lrm=1.0,wd=0.01,wd2=0.01,steps=16,pat=10,pat2=10,avg=3,soft=2.0,joint=1,hh=(64,64),start=0.1,bmax=256)
